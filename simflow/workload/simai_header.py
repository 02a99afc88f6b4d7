"""The first line of a SimAI workload file: the kind of workload, then the parallel layout."""

import difflib
import re
from collections import deque
from decimal import Decimal

from simflow.errors import InputError, quoted
from simflow.names import folded
from simflow.topology.fabric import MAX_GPUS
from simflow.topology.simai_text import Line, is_number, parse_whole
from simflow.units import MAX_SIZE_BYTES, counted
from simflow.workload.trace import Workload

USUAL_KIND = "HYBRID_TRANSFORMER_FWD_IN_BCKWD"
_TP_KEY = "model_parallel_NPU_group"
HEADER_FORM = f"Start it like: {USUAL_KIND} {_TP_KEY}: 8 ep: 1 pp: 1 vpp: 1 ga: 1 all_gpus: 64"

# The other kinds come from ASTRA-sim, where each has a schedule of its own.
_MODELLED_KINDS = (USUAL_KIND, "HYBRID_TRANSFORMER")
_OTHER_KINDS = (
    "DATA",
    "MODEL",
    "MICRO",
    "HYBRID_DATA_MODEL",
    "HYBRID_MODEL_DATA",
    "HYBRID_DLRM",
    "HYBRID_DLRM_ENHANCED",
    "HYBRID_CUSTOMIZED",
    "DISTRIBUTED_INFERENCE",
)
_KINDS = {folded(kind): kind for kind in (*_MODELLED_KINDS, *_OTHER_KINDS)}

_COUNT_KEYS = (_TP_KEY, "ep", "pp", "vpp", "ga", "all_gpus")
_LIST_KEYS = ("checkpoints", "checkpoint_initiates")
_KEYS = {folded(key): key for key in (*_COUNT_KEYS, *_LIST_KEYS, "pp_comm")}
# With the full-width colon and comma of a Chinese or Japanese keyboard.
_SEPARATOR = re.compile(r"[\s:=,\"\uff1a\uff0c]+")
_MAX_LIST_VALUE = (1 << 31) - 1
_UNKNOWN_KEYS_NAMED = 5


def _words(line: Line) -> list[str]:
    return [word for word in _SEPARATOR.split(line.text) if word] or [line.text]


def starts_with_kind(line: Line) -> bool:
    return folded(_words(line)[0]) in _KINDS


def is_customized(header: Line) -> bool:
    """Whether each row may name a kind of its own in a last, extra column."""
    return _KINDS.get(folded(_words(header)[0])) == "HYBRID_CUSTOMIZED"


def without_row_kind(row: Line) -> Line:
    has_kind = len(row.fields) > 1 and folded(row.fields[-1]) in _KINDS
    return row._replace(fields=row.fields[:-1]) if has_kind else row


def parse_header(line: Line) -> Workload:
    """A workload with the header's layout and warnings, and no layers yet."""
    first_word, *words = _words(line)
    kind = _parse_kind(first_word)
    values, unknown_keys = _parse_keys(deque(words))
    if _TP_KEY not in values and kind in _MODELLED_KINDS:
        others = f" (it has {quoted(unknown_keys[0])}, which is unknown)" if unknown_keys else ""
        raise InputError(
            f"the header has no {_TP_KEY}{others}", f"Add the TP size, like {_TP_KEY}: 8"
        )
    warnings = [_unknown_key_warning(key) for key in unknown_keys[:_UNKNOWN_KEYS_NAMED]]
    if len(unknown_keys) > _UNKNOWN_KEYS_NAMED:
        warnings.append(f"So are {len(unknown_keys) - _UNKNOWN_KEYS_NAMED:,} more of its keys.")
    if kind not in _MODELLED_KINDS:
        no_tp = "" if _TP_KEY in values else f" The header has no {_TP_KEY}, so TP is 1."
        warnings.append(
            f"The schedule of workload kind {kind} is not modelled. The rows run as in "
            f"{USUAL_KIND}, with every column used, so times may differ from SimAI's.{no_tp}"
        )
    single = {key: numbers[0] for key, numbers in values.items() if key not in _LIST_KEYS}
    return Workload(
        layers=(),
        gpus=single.get("all_gpus"),
        tp=single.get(_TP_KEY, 1),
        ep=single.get("ep", 1),
        pp=single.get("pp", 1),
        layers_per_stage=single.get("vpp", 1),
        micro_batches=single.get("ga", 1),
        pipeline_send_bytes=single.get("pp_comm", 0),
        checkpoints=values.get("checkpoints", ()),
        checkpoint_initiates=values.get("checkpoint_initiates", ()),
        warnings=tuple(warnings),
    )


def _parse_kind(word: str) -> str:
    kind = _KINDS.get(folded(word))
    if kind is None:
        raise InputError(f"the header starts with {quoted(word)}, an unknown kind", HEADER_FORM)
    return kind


def _parse_keys(words: deque[str]) -> tuple[dict[str, tuple[int, ...]], list[str]]:
    values: dict[str, tuple[int, ...]] = {}
    unknown_keys: dict[str, None] = {}
    while words:
        word = words.popleft()
        fields = []
        while words and is_number(words[0]):
            fields.append(words.popleft())
        key = _KEYS.get(folded(word))
        if key is None:
            unknown_keys[word] = None
            continue
        if not fields:
            given = f"is {quoted(words[0])}" if words else "has no value"
            raise InputError(f"the header's {key} {given}", f"Give it a number, like {key}: 1")
        numbers = _parse_list(key, fields) if key in _LIST_KEYS else (_parse_single(key, fields),)
        if values.setdefault(key, numbers) != numbers:
            raise InputError(f"the header gives {key} twice, with different values", "Remove one")
    return values, list(unknown_keys)


def _parse_single(key: str, fields: list[str]) -> int:
    if len(fields) > 1:
        cause = f"the header's {key} is {quoted(' '.join(fields))}"
        raise InputError(cause, "Give it one number, with no separators")
    if key != "pp_comm":
        return parse_whole(fields[0], key, 1, MAX_GPUS)
    # AICB divides this size by TP and writes the quotient as it comes.
    size_bytes = Decimal(fields[0])
    has_fraction = 0 < size_bytes < MAX_SIZE_BYTES and size_bytes % 1
    return int(size_bytes) if has_fraction else parse_whole(fields[0], key, 0, MAX_SIZE_BYTES)


def _parse_list(key: str, fields: list[str]) -> tuple[int, ...]:
    count, *rows = (parse_whole(field, f"a value of {key}", 0, _MAX_LIST_VALUE) for field in fields)
    if count != len(rows):
        raise InputError(
            f"the number of {key} is wrong: {count} declared and {len(rows)} found",
            f"Give a count and then that many row indices, like {key}: 2 0 4",
        )
    return tuple(rows)


def check_checkpoints(workload: Workload) -> None:
    """Refuse a checkpoint index that names no row."""
    rows = len(workload.layers)
    lists = (workload.checkpoints, workload.checkpoint_initiates)
    for key, indices in zip(_LIST_KEYS, lists, strict=True):
        for index in indices:
            if not 0 <= index < rows:
                raise InputError(
                    f"{key} names row {index}, but the workload has {counted(rows, 'row')}",
                    f"Rows count from 0, so the last is {rows - 1}",
                )


def _unknown_key_warning(word: str) -> str:
    nearest = difflib.get_close_matches(folded(word)[:64], _KEYS, n=1)
    hint = f" Did you mean {_KEYS[nearest[0]]}?" if nearest else ""
    return f"The workload header's key {quoted(word)} is unknown and ignored.{hint}"


def format_header(workload: Workload) -> str:
    values = {
        _TP_KEY: workload.tp,
        "ep": workload.ep,
        "pp": workload.pp,
        "vpp": workload.layers_per_stage,
        "ga": workload.micro_batches,
        "all_gpus": workload.gpus,
        "checkpoints": _format_list(workload.checkpoints),
        "checkpoint_initiates": _format_list(workload.checkpoint_initiates),
        "pp_comm": workload.pipeline_send_bytes,
    }
    keys = " ".join(f"{key}: {value}" for key, value in values.items() if value is not None)
    return f"{USUAL_KIND} {keys}"


def _format_list(rows: tuple[int, ...]) -> str:
    return " ".join(map(str, (len(rows), *rows)))
