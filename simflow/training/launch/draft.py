"""A request while its flags are being read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from simflow.training.launch.flags import Flags
from simflow.training.launch.request import Request
from simflow.training.options import JOB_OPTIONS


@dataclass
class Draft:
    flags: Flags
    request: Request = field(default_factory=Request)
    model_shape: Mapping[str, Any] = field(default_factory=dict)
    """The options of the model that the user or the script names."""
    is_mindspeed: bool = False

    @property
    def given(self) -> Mapping[str, Any]:
        return self.flags.given

    def state(self, **options: object) -> None:
        """None leaves an option as it is."""
        stated = {name: each for name, each in options.items() if each is not None}
        self.request.options |= stated
        self.request.assumed -= stated.keys()

    def assume(self, **options: object) -> None:
        """The program's defaults, for options that nothing has stated."""
        unstated = {name: options[name] for name in options if name not in self.request.options}
        self.state(**unstated)
        self.request.assumed |= unstated.keys()

    def count(self, option: str, *names: str) -> None:
        least = JOB_OPTIONS[option].metadata["least"]
        self.state(**{option: self.flags.count(*names, option=option, least=least)})

    def switch(self, option: str, *names: str, to: object = True) -> None:
        if self.flags.on(*names):
            self.state(**{option: to})

    def value(self, option: str, default: Any = None) -> Any:
        """What the job will have, as far as is known yet."""
        sources = (self.given, self.request.options, self.model_shape)
        return next((each[option] for each in sources if option in each), default)

    def skip(self, name: str, with_value: bool = False) -> None:
        """Report a flag that is known, but whose effect here is not simulated."""
        flag = self.flags.by_name[name]
        value = " ".join(self.flags.words(name))[:60] if with_value else ""
        self.request.not_modelled.append(f"{flag.shown} {value}".strip())
