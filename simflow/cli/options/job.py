"""The options that describe a training job, made from `JOB_OPTIONS`."""

import re
from collections.abc import Iterator
from dataclasses import MISSING, Field, dataclass, fields, make_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Option

from simflow.cli.help_page import RARE
from simflow.cli.options.common import option
from simflow.cli.options.fabric import FabricFlags
from simflow.names import Name, flag
from simflow.training.options import TOPICS

# These come first in --help. Any other option is listed after them, under its topic.
_USUAL = re.compile(
    "layers|hidden|(kv_)?heads|head_dim|ffn|gated_mlp|vocab|untied_embeddings|experts|topk"
    "|seq|(micro|global)_batch(es)?|[tpced]p|vpp|zero|sequence_parallel|[td]p_overlap|recompute"
    "|attention|precision|stack|schedule|sp_splits|split_strategy"
    "|mtp_layers|ep_overlap|dispatcher|dp_replicate|optimizer|offload_optimizer|lora_rank"
    "|fp8_scaling|recompute_modules|cuda_graphs"
)
_METAVARS = {int: "N", float: "X", tuple[int, ...]: "N,N..."}


@dataclass(frozen=True)
class _Sources:
    SECTION = "Job (an option below overrides what these say)"

    model: Annotated[
        str | None,
        option(
            "NAME",
            "A Hugging Face config.json or its folder, or a name such as gpt3-175b, llama3-70b, "
            "mixtral-8x7b, qwen3-235b-a22b, gpt-oss-120b, deepseek-v3 or kimi-k2.",
        ),
    ] = None
    script: Annotated[
        Path | None,
        option(
            "FILE",
            "A launch script, which is not run; a framework's YAML or TOML; or the log of a run of "
            "Megatron, NeMo or torchtitan, to set beside the prediction.",
            "--from",
        ),
    ] = None
    script_args: Annotated[
        str | None, option("TEXT", "The script's own arguments ($1, $2...), in quotes.")
    ] = None
    env: Annotated[
        list[str] | None, option("NAME=VALUE", "A variable that the script reads. May repeat.")
    ] = None
    megatron_args: Annotated[
        str | None, option("TEXT", "Megatron's or MindSpeed's arguments, in quotes.")
    ] = None
    deepspeed: Annotated[Path | None, option("FILE", "A DeepSpeed JSON file.")] = None
    log: Annotated[
        Path | None, option("FILE", "A run's log, where --from or the options give its job.")
    ] = None

    @property
    def options(self) -> dict[str, Any]:
        """Those given, as keywords of `train`."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def with_fabric(self, fabric_flags: FabricFlags) -> dict[str, Any]:
        """The same, with the options that build a fabric."""
        return {**self.options, **fabric_flags.options, "gpus": fabric_flags.gpus}


def _flags() -> Iterator[tuple[str, Any, None]]:
    for topic in TOPICS:
        title = re.sub(r"\B(?=[A-Z])", " ", topic.__name__).capitalize()
        for each in fields(topic):
            section = title if _USUAL.fullmatch(each.name) else title + RARE
            yield each.name, _annotation(each, section), None


def _annotation(field: Field[Any], section: str) -> Any:
    kind: Any = field.type
    name, text = flag(field.name), _help(field)
    if kind is bool:
        both = f"{name}/--no-{name[2:]}"
        declared = Option(both, help=text, show_default=False, rich_help_panel=section)
        return Annotated[bool | None, declared]
    # Names and lists stay text, so that the library checks them as it does a caller's.
    parsed = kind if kind in (int, float) else str
    metavar = _METAVARS.get(kind, "NAME,NAME..." if get_args(kind) else "NAME")
    declared = Option(name, metavar=metavar, help=text, show_default=False, rich_help_panel=section)
    return Annotated[parsed | None, declared]


def _help(field: Field[Any]) -> str:
    """The option's text, its choices, and its default in brackets."""
    text, bracket, default = field.metadata["help"].removesuffix(".").rpartition("(")
    if not (bracket and default.endswith(")")):
        text, default = text + bracket + default, ""
    kind = next(iter(get_args(field.type)), field.type)
    if isinstance(kind, type) and issubclass(kind, Name):
        *others, last = kind
        text = f"{text.rstrip()}: {', '.join(others)} or {last}".removeprefix(": ")
    if not default and field.default is not MISSING and field.default is not False:
        default = "on)" if field.default is True else f"{field.default or 0})"
        default = "" if field.default == () else default
    return f"{text.rstrip()} ({default}.".lstrip() if default else f"{text}."


if TYPE_CHECKING:
    JobFlags = _Sources
else:
    JobFlags = make_dataclass(
        "JobFlags", _flags(), bases=(_Sources,), frozen=True, eq=False, repr=False
    )
