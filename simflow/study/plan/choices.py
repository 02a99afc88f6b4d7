"""What a user fixes or leaves open, and a layout as the options of `train`."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from itertools import groupby
from typing import Any

from simflow.errors import InputError, quoted
from simflow.names import flag, folded
from simflow.study.plan.layouts import OF_FAMILIES, OF_MEMBERS, Values
from simflow.training.job import Job, checked_options, job_of
from simflow.training.launch.catalogue import model_request
from simflow.training.launch.request import Request
from simflow.training.options import JOB_OPTIONS, Model, Sharding

_SEARCHED = {*OF_FAMILIES, *OF_MEMBERS, "delay_wgrad"}
_OF_ONE_LAYOUT = {
    *("ulysses", "p2p_overlap", "sharding", "dp_overlap", "param_overlap", "spread_optimizer"),
    *("defer_sync", "recompute_layers", "recompute_every", "recompute_interval"),
}
"""A file sets these to suit its own layout."""
_ALIKE = ("stack", "gradient_bytes", "fused_rope")
_OF_PLANS = [n for n in JOB_OPTIONS if n in {*_SEARCHED, *_OF_ONE_LAYOUT, *_ALIKE}]
_IMPLIED = ("dp", "micro_batches", "dp_shard", "layers_per_chunk")
"""By other options, which are listed in their place."""
_MAIN = ("tp", "pp", "micro_batch", "zero")
_OF_THE_WORK = {*(each.name for each in fields(Model)), "seq", "global_batch"}
_BY_SPELLING = {folded(name): name for name in JOB_OPTIONS}
_EXAMPLE = 'Write it like "tp=8 pp=4" or "--tp 8 --pp 4"'


def is_foreign(request: Request) -> bool:
    """Whether the job comes from a file that holds no command line of Megatron's."""
    of_model = model_request(request.model).inputs if request.model else []
    files = [path.lower() for path in request.inputs if path not in of_model]
    # Only Megatron's reader says whether the mask is broadcast.
    is_megatrons = "mask_broadcast" in request.options
    is_megatrons &= request.options.get("sharding") is not Sharding.DEEPSPEED
    return any(not is_megatrons or path.endswith((".yaml", ".yml", ".toml")) for path in files)


def imported_layout(request: Request) -> list[str]:
    """The choices that a file or Megatron's arguments make."""
    stated = request.options.keys() - request.given.keys() - request.assumed
    return [name for name in _OF_PLANS if name in stated & _SEARCHED]


def fixed_options(request: Request, any_layout: bool) -> Values:
    options = checked_options(request.options)
    opened = request.assumed & {"dispatcher", "expert_tp"}  # An absent flag is no choice.
    if any_layout:
        opened |= _SEARCHED | _OF_ONE_LAYOUT
        opened -= {"sharding"} if is_foreign(request) else set()
        opened -= {"ulysses"} if "cp" in request.given else set()
    opened -= request.given.keys()
    return {name: value for name, value in options.items() if name not in opened}


def asked_options(asked: str | Mapping[str, Any]) -> Values:
    """Of one `--why`, in their own types."""
    try:
        options = checked_options(dict(_pairs(asked) if isinstance(asked, str) else asked))
    except InputError as error:
        raise InputError(f"in --why {quoted(asked)}, {error.cause}", error.fix) from None
    if not options:
        raise InputError("--why names no option", _EXAMPLE)
    if changed := sorted(options.keys() & _OF_THE_WORK):
        cause = f"--why changes {flag(changed[0])}, so its step would do other work"
        raise InputError(cause, "Make a second plan for that")
    return options


def _pairs(text: str) -> Iterator[tuple[str, object]]:
    # A comma before a name parts options; any other is inside a list.
    words = re.sub(r"[,;]\s*(?=[\w-]+\s*=|--)|=", " ", text).split()[::-1]
    while words:
        spelt = folded(word := words.pop())
        name = _BY_SPELLING.get(spelt) or _BY_SPELLING.get(spelt.removeprefix("no"))
        is_switch, is_on = name and JOB_OPTIONS[name].type is bool, spelt in _BY_SPELLING
        if name is None or not (is_on or is_switch):
            raise InputError(f"{quoted(word)} is no option of `train`", _EXAMPLE)
        if is_switch:
            has_value = is_on and words and folded(words[-1]).removeprefix("no") not in _BY_SPELLING
            yield name, words.pop() if has_value else is_on
        elif words and not words[-1].startswith("--"):
            yield name, words.pop()
        else:
            raise InputError(f"{flag(name)} has no value", _EXAMPLE)


def options_text(options: Mapping[str, Any]) -> str:
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), _listed(value) if isinstance(value, tuple) else str(value)]
    return " ".join(shlex.quote(word) for word in words)


def _listed(items: tuple[object, ...]) -> str:
    runs = [(item, len([*same])) for item, same in groupby(items)]
    return ",".join(f"{item}*{n}" if n > 2 else ",".join([str(item)] * n) for item, n in runs)


def train_options(job: Job, request: Request, read: Callable[[Values], Request]) -> Values:
    """What `train` needs for this job beside the plan's own options, and the main choices.
    `read` gives the request with more options."""
    wanted = job.options
    base = {n: v for n, v in request.options.items() if n not in request.given.keys() & _OF_PLANS}
    listed = {name: wanted[name] for name in _OF_PLANS}
    # Megatron's default for expert TP would follow the TP that is added.
    kept = {*_MAIN, *["vpp"] * (wanted["vpp"] > 1), *request.assumed & {"expert_tp"}}
    for name in dict.fromkeys((*_IMPLIED, *reversed(_OF_PLANS))):
        fewer = {other: value for other, value in listed.items() if other != name}
        if name in kept:
            continue
        with suppress(InputError):
            listed = fewer if job_of(base | fewer, job.layout.gpus)[0].options == wanted else listed
    if request.assumed:  # A program's defaults may follow from the options that were added.
        with suppress(InputError):
            found = job_of(read(listed).options, job.layout.gpus)[0].options
            listed |= {name: value for name, value in wanted.items() if found[name] != value}
    return listed
