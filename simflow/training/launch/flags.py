"""A command's `--flags`, their typed values, and the draft of a request that they fill in."""

import math
import re
import shlex
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import translate
from importlib import resources
from typing import Any, TypeVar

from simflow.errors import InputError, quoted
from simflow.files import StrPath
from simflow.names import folded, unknown_name
from simflow.training.launch.request import Request
from simflow.training.launch.shell.state import is_known, known_part, require_known, without_unset
from simflow.training.options import JOB_OPTIONS

_TABLES = tomllib.loads(resources.files(__package__).joinpath("data/flags.toml").read_text("utf-8"))
MAX_ARGUMENT_CHARACTERS = 1 << 17
_FLAG = re.compile(r"(?:--|[\u2013\u2014]-?)(?=[A-Za-z])")  # Word processors join the dashes.
_FALSE = ("false", "no", "0", "off", "none")
T = TypeVar("T")


def _names(table: str) -> frozenset[str]:
    return frozenset(" ".join(_TABLES[table].values()).split())


def _group(table: str, group: str) -> frozenset[str]:
    return frozenset(_TABLES[table][group].split())


REFUSED = {name: kind for kind, names in _TABLES["refused"].items() for name in names.split()}
"""By flag, the kind of model that it makes."""
USUAL: dict[str, str] = _TABLES["usual"]
"""By flag that is not modelled, the values at which it has no effect."""
MINDSPEED = _group("megatron", "mindspeed")
OLD = _group("megatron", "old")
SHAPE = _group("megatron", "shape") | REFUSED.keys()
MEGATRON = _names("megatron")
TRAINER = _names("trainer")
# A log of any model lists these sizes, so they must not be taken from it.
NOT_MODELLED = _names("not_modelled") | (REFUSED.keys() - {"img-h", "img-w", "patch-dim"})
NO_EFFECT = _names("no_effect")
_SMALL = _group("not_modelled", "small")
_FAMILIES = re.compile("|".join(translate(name) for name in sorted(NO_EFFECT) if "*" in name))
DTYPE_BYTES = {
    spelling: size
    for size, names in ((4, "fp32 float32"), (2, "bf16 fp16 bfloat16 float16"), (1, "fp8 uint8"))
    for name in names.split()
    for spelling in (name, f"torch.{name}")
}


def has_no_effect(name: str) -> bool:
    if name in MEGATRON or name in TRAINER or name in NOT_MODELLED or name in REFUSED:
        return False
    return name in NO_EFFECT or _FAMILIES.match(name) is not None


def by_importance(entries: list[str]) -> list[str]:
    """Entries of `not_modelled`: large effects, then small ones, then unknown flags and keys."""

    def rank(entry: str) -> int:
        first, _, rest = entry.partition(" ")
        name = first.rpartition(".")[2].lstrip("-").replace("_", "-")
        if name in _SMALL:
            return 1
        # A reader adds a value or words of its own only to what it knows to matter.
        return 0 if rest or name in NOT_MODELLED or name in MEGATRON or name in TRAINER else 2

    return sorted(entries, key=rank)


@dataclass(frozen=True)
class Flag:
    written: str
    """With a mark, if it is passed only under a condition that is not known."""
    values: list[str]
    path: StrPath | None = None
    line: int | None = None

    @property
    def shown(self) -> str:
        return known_part(self.written)[:80].encode("unicode_escape").decode()

    def error(self, fix: str) -> InputError:
        state = f"is {quoted(known_part(' '.join(self.values)))}" if self.values else "has no value"
        return InputError(f"{self.shown} {state}", fix, self.path, self.line)


def split_arguments(text: str) -> list[str]:
    """The words of arguments typed on their own, with no variables."""
    if len(text) > MAX_ARGUMENT_CHARACTERS:
        cause = f"the arguments are over the limit of {MAX_ARGUMENT_CHARACTERS:,} characters"
        raise InputError(cause, "Leave out the lists of data files")
    plain = re.sub(r"\\[ \t\r]*(\n|$)|[\0\u00a0\ufeff]", " ", text)
    try:
        words = shlex.split(re.sub(r"(?<!\S)#.*", "", plain))
        if len(words) == 1 and " " in words[0].partition("=")[0]:  # Quoted once more, as in YAML.
            words = shlex.split(words[0])
    except ValueError:
        raise InputError("a quote in the arguments is never closed", "Close it") from None
    if words and not _FLAG.match(words[0]):
        cause = f"the arguments start with {quoted(words[0])}, which is not a flag"
        raise InputError(cause, "Start with a --flag, or give a whole script with --from")
    return words


def parse_flags(words: Iterable[str]) -> dict[str, Flag]:
    """By name, without dashes in front and with `-` for `_`. The last of a name counts."""
    flags: dict[str, Flag] = {}
    values: list[str] = []
    # An element of an array holds both values when an undecided condition sets it.
    for word in (
        each for whole in words for each in ([whole] if is_known(whole) else whole.split())
    ):
        bare = without_unset(word.partition("=")[0]).strip()
        if start := _FLAG.match(bare):
            values = word.split("=", 1)[1:]
            flags[known_part(bare[start.end() :]).replace("_", "-")] = Flag(bare, values)
        else:
            values.append(word)
    return flags


@dataclass
class Flags:
    """Each getter takes the spellings of one flag, and gives None if none of them is there."""

    by_name: dict[str, Flag]
    given: Mapping[str, object] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def find(self, *names: str) -> Flag | None:
        return next((self.by_name[name] for name in names if name in self.by_name), None)

    def on(self, *names: str) -> bool:
        """Whether any of these switches is set, bare or with a value like `True`."""
        for flag in (self.by_name[name] for name in names if name in self.by_name):
            require_known(flag.written, flag.shown)
            value = "".join(flag.values[:1])
            # A value that is wholly unknown may be further flags, and gets a warning as such.
            if known_part(value).lower() in (*_FALSE, "true"):
                require_known(without_unset(value), flag.shown)
            if known_part(value).lower() not in _FALSE:
                return True
        return False

    def words(self, *names: str) -> list[str]:
        flag = self.find(*names)
        if flag is None or self.text(*names) is None:
            return []
        text = require_known(without_unset(" ".join(flag.values)), flag.shown)
        return re.findall(r"[^\s,\[\]'\"]+", text)

    def text(self, *names: str, option: str | None = None) -> str | None:
        """The value. One that is not known is an error, unless the user gave `option`."""
        flag = self.find(*names)
        if flag is None:
            return None
        if not flag.values:
            raise flag.error("Give it one")
        try:
            require_known(flag.written, flag.shown, option)
            return require_known(flag.values[0], flag.shown, option).strip()
        except InputError:
            if option in self.given:
                return None
            raise

    def number(self, *names: str, option: str | None = None) -> float | None:
        flag, text = self.find(*names), self.text(*names, option=option)
        if flag is None or text is None:
            return None
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not 0 <= number < 2**53:
            raise flag.error("Give a number that is not negative")
        return number

    def count(self, *names: str, option: str | None = None, least: int = 1) -> int | None:
        flag, number = self.find(*names), self.number(*names, option=option)
        if flag is None or number is None:
            return None
        if not number.is_integer() or number < least:
            raise flag.error(f"Give a whole number, {least} or more")
        return int(number)

    def counts(self, name: str) -> tuple[int, ...]:
        words = self.words(name)
        if not all(re.fullmatch(r"[0-9]{1,9}", word) for word in words):
            raise self.by_name[name].error("Give whole numbers, like 0,7")
        return tuple(map(int, words))

    def choice(self, name: str, choices: Mapping[str, T], option: str | None = None) -> T | None:
        text = self.text(name, option=option)
        if text is None:
            return None
        for spelling, meaning in choices.items():
            if folded(spelling) == folded(text):
                return meaning
        raise self.by_name[name].error(unknown_name(name, text, choices).fix or "")


@dataclass
class Draft:
    """A request while its flags are being read."""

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

    def read(self, counts: Mapping[str, str], switches: Mapping[str, str]) -> None:
        """From tables of each option's flags."""
        for option, names in counts.items():
            self.count(option, *names.split())
        for option, names in switches.items():
            self.switch(option, *names.split())

    def value(self, option: str, default: Any = None) -> Any:
        """What the job will have, as far as is known yet."""
        sources = (self.given, self.request.options, self.model_shape)
        return next((each[option] for each in sources if option in each), default)

    def skip(self, name: str, with_value: bool = False) -> None:
        """Report a flag that is known, but whose effect here is not simulated."""
        flag = self.flags.by_name[name]
        value = " ".join(self.flags.words(name))[:60] if with_value else ""
        self.request.not_modelled.append(f"{flag.shown} {ascii(value)[1:-1]}".strip())
