"""Reads and writes SimAI's workload file.

The file has a header with the kind of workload and its parallel layout, then a row count, then one
row for each layer.
"""

import dataclasses
import difflib
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import islice

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, atomic_write, read_text
from simflow.names import Collective, Group, Phase, folded
from simflow.topology.fabric import MAX_GPUS
from simflow.topology.formats.simai_text import (
    MAX_NOISE_LINES,
    Line,
    content_lines,
    count_mismatch,
    is_number,
    parse_whole,
    resembles_link,
    resembles_topology_header,
    resembles_workload_header,
)
from simflow.units import MAX_SIZE_BYTES, counted
from simflow.workload.simai.layers import (
    ROW_GROUPS,
    GroupCollective,
    RowPhase,
    Workload,
    WorkloadRow,
)

MAX_WORKLOAD_MIB = 128
MAX_ROWS = 1 << 19
MAX_LINES = 8 * MAX_ROWS

_OTHER_FORMATS = {
    "comm_type,comm_group,": (
        "this is AICB's replay CSV, not a SimAI workload",
        "Give the .txt file that AICB's SimAI_training_workload_generator writes",
    ),
    "file name, expose dp comm,": (
        "this is a table of SimAI's results, not a workload",
        "Give the workload file that it was made from",
    ),
}

_USUAL_KIND = "HYBRID_TRANSFORMER_FWD_IN_BCKWD"
_TP_KEY = "model_parallel_NPU_group"
_HEADER_FORM = f"Start it like: {_USUAL_KIND} {_TP_KEY}: 8 ep: 1 pp: 1 vpp: 1 ga: 1 all_gpus: 64"

# The other kinds come from ASTRA-sim, where each has a schedule of its own.
_MODELLED_KINDS = (_USUAL_KIND, "HYBRID_TRANSFORMER")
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

_MAX_TIME_NS = 10**15
_COLUMNS = 12
_ROW_FORM = (
    "A row is one line, parted by tabs or spaces: a name, -1, then time, collective and size for "
    "each of forward, input gradient and weight gradient, then the update time"
)
_NONE = "NONE"
_PHASE_COLUMNS = {Phase.FORWARD: 2, Phase.INPUT_GRADIENT: 5, Phase.WEIGHT_GRADIENT: 8}
_DEFAULT_GROUPS = {
    Phase.FORWARD: Group.TP,
    Phase.INPUT_GRADIENT: Group.TP,
    Phase.WEIGHT_GRADIENT: Group.DP,
}
_NOT_IN_SIMAI = (Collective.BROADCAST, Collective.REDUCE, Collective.SENDRECV)


def _token(collective: Collective, suffix: Group | None) -> str:
    return collective.name if suffix is None else f"{collective.name}_{suffix.name}"


_TOKENS = {
    folded(_token(collective, suffix)): (collective, suffix)
    for collective in Collective
    for suffix in (None, *ROW_GROUPS)
}


def read_workload(path: StrPath) -> Workload:
    """Read the SimAI or AICB workload file at `path`.

    Raises
    ------
    InputError
        If the file is damaged. Whether its groups fit its GPUs is checked when it runs.

    Examples
    --------
    >>> import simflow
    >>> _ = simflow.write_workload(simflow.collective_workload("allreduce", dp=16), "w.txt")
    >>> simflow.read_workload("w.txt").gpus
    16
    """
    with located(path):
        text = read_text(path, MAX_WORKLOAD_MIB)
        if text.count("\n") > MAX_LINES:
            cause = f"the file is over the limit of {MAX_LINES:,} lines"
            raise InputError(cause, f"Give at most {MAX_ROWS:,} rows")
        lines = content_lines(text)
        header_line, count_line = _find_header(lines)
        with located(path, header_line.number):
            workload = _parse_header(header_line)
        if _is_customized(header_line):
            lines = map(_without_row_kind, lines)
        layers, row_warnings = _read_rows(lines, count_line)
    workload = dataclasses.replace(
        workload, layers=layers, path=str(path), warnings=workload.warnings + row_warnings
    )
    with located(path, header_line.number):
        _check_checkpoints(workload)
    return workload


def _is_count(line: Line) -> bool:
    return len(line.fields) == 1 and is_number(line.text)


def _find_header(lines: Iterator[Line]) -> tuple[Line, Line]:
    """The header and the row count. Only the pair tells a header from a title like `Model A`."""
    before: list[Line] = []
    for line in islice(lines, MAX_NOISE_LINES + 2):
        if before and _is_count(line) and _resembles_header(before[-1]):
            return before[-1], line
        if _is_topology(before, line):
            raise InputError(
                "this is a SimAI topology, not a workload",
                "Give a workload file here; `simflow workload` writes one",
            )
        for start, (cause, fix) in _OTHER_FORMATS.items():
            if line.text.lower().startswith(start):
                raise InputError(cause, fix)
        if _resembles_row(line) and not _resembles_header(line):
            raise _missing_header(before, line)
        before.append(line)
    raise _missing_header(before, None)


def _resembles_header(line: Line) -> bool:
    return _starts_with_kind(line) or resembles_workload_header(line)


def _is_topology(before: list[Line], line: Line) -> bool:
    """Whether `line` is what follows a topology's header: switch ids or a link."""
    if not before or len(before[-1].fields) > 6 or not resembles_topology_header(before[-1]):
        return False
    return resembles_link(line) or _is_count(line)


def _missing_header(before: list[Line], first_row: Line | None) -> InputError:
    for line, following in reversed(list(zip(before, [*before[1:], first_row], strict=False))):
        if _resembles_header(line):
            found = "the file ends" if following is None else f"found {quoted(following.text)}"
            return InputError(
                f"the row count should follow the header, but {found}",
                "Keep the header on one line, and put the number of rows alone on the next",
                line=(following or line).number,
            )
    if first_row is not None:
        if len(before) >= 2 and _is_count(before[-1]):
            cause = f"{quoted(before[-2].text)} is not a workload header"
            return InputError(cause, _HEADER_FORM, line=before[-2].number)
        return InputError("there is no header before this row", _HEADER_FORM, line=first_row.number)
    return InputError("this is not a SimAI workload: it has no header", _HEADER_FORM)


def _read_rows(
    lines: Iterator[Line], count_line: Line
) -> tuple[tuple[WorkloadRow, ...], tuple[str, ...]]:
    with located(None, count_line.number):
        declared = parse_whole(count_line.text, "the row count", 0, MAX_ROWS)
    layers: list[WorkloadRow] = []
    noise: list[Line] = []
    unused_size_lines: list[int] = []
    # A file repeats the same few phases for every layer and micro-batch.
    parse_phase = lru_cache(maxsize=1024)(_parse_phase)
    for line in lines:
        if not _resembles_row(line) and len(noise) < MAX_NOISE_LINES:
            noise.append(line)
            continue
        if noise:
            raise InputError(
                f"{quoted(noise[0].text)} is not a row of 12 columns",
                "Complete it or remove it, or start it with # if it is a comment",
                line=noise[0].number,
            )
        if len(layers) > declared:
            # The count is wrong whatever the rest holds, and counting is quicker than parsing.
            found = len(layers) + 1 + sum(map(_resembles_row, islice(lines, MAX_ROWS)))
            if found > MAX_ROWS:
                cause = f"the file has more rows than the limit of {MAX_ROWS:,}"
                raise InputError(cause, "Split the workload")
            raise count_mismatch("rows", declared, found, count_line.number)
        with located(None, line.number):
            layers.append(_parse_row(line.fields, parse_phase))
        if _has_unused_size(line.fields):
            unused_size_lines.append(line.number)
    if len(layers) != declared:
        first_noise = noise[0] if noise else None
        raise count_mismatch("rows", declared, len(layers), count_line.number, first_noise)
    if not layers:
        raise InputError("the workload has no rows", "Add at least one", line=count_line.number)
    if not unused_size_lines:
        return tuple(layers), ()
    warning = (
        "A size beside NONE sends nothing. The workload has one in "
        f"{counted(len(unused_size_lines), 'row')}, first on line {unused_size_lines[0]}."
    )
    return tuple(layers), (warning,)


def _words(line: Line) -> list[str]:
    return [word for word in _SEPARATOR.split(line.text) if word] or [line.text]


def _starts_with_kind(line: Line) -> bool:
    return folded(_words(line)[0]) in _KINDS


def _is_customized(header: Line) -> bool:
    """Whether each row may name a kind of its own in a last, extra column."""
    return _KINDS.get(folded(_words(header)[0])) == "HYBRID_CUSTOMIZED"


def _without_row_kind(row: Line) -> Line:
    has_kind = len(row.fields) > 1 and folded(row.fields[-1]) in _KINDS
    return row._replace(fields=row.fields[:-1]) if has_kind else row


def _parse_header(line: Line) -> Workload:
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
            f"{_USUAL_KIND}, with every column used, so times may differ from SimAI's.{no_tp}"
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
        raise InputError(f"the header starts with {quoted(word)}, an unknown kind", _HEADER_FORM)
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


def _check_checkpoints(workload: Workload) -> None:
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


def _resembles_row(line: Line) -> bool:
    """True also for a damaged row, so that it is reported and not skipped as log output."""
    if "-1" in line.fields[1:2] + line.fields[-_COLUMNS:][1:2]:
        return True
    fields = line.loose_fields
    tokens = sum(folded(field) in _TOKENS or field.upper() == _NONE for field in fields)
    numbers = sum(map(is_number, fields))
    return tokens >= 2 or numbers >= (3 if tokens else 7)


def _parse_row(fields: list[str], parse_phase: Callable[..., RowPhase]) -> WorkloadRow:
    name, rest = fields[: 1 - _COLUMNS], fields[1 - _COLUMNS :]
    # Extra words are part of the name only where nothing suggests two rows run together.
    if len(name) > 1 and rest[0] == "-1" and "-1" not in name:
        fields = [" ".join(name), *rest]
    if len(fields) != _COLUMNS:
        cause = f"this row has {counted(len(fields), 'column')} where {_COLUMNS} are needed"
        raise InputError(cause, _ROW_FORM)
    if not is_number(fields[1]):
        raise InputError(f"the second column is {quoted(fields[1])} where -1 is usual", _ROW_FORM)
    forward, input_gradient, weight_gradient = (
        parse_phase(phase, *fields[column : column + 3]) for phase, column in _PHASE_COLUMNS.items()
    )
    update_ns = parse_whole(fields[-1], "the update time", 0, _MAX_TIME_NS)
    return WorkloadRow(fields[0], forward, input_gradient, weight_gradient, update_ns)


def _parse_phase(phase: Phase, time: str, token: str, size: str) -> RowPhase:
    compute_ns = parse_whole(time, f"the {phase} time", 0, _MAX_TIME_NS)
    meaning = _TOKENS.get(folded(token))
    if meaning is None and token.upper() != _NONE:
        raise _unknown_token(token, phase)
    size_bytes = parse_whole(size, f"the {phase} size", 0, MAX_SIZE_BYTES)
    if meaning is None:
        return RowPhase(compute_ns)
    collective, suffix = meaning
    group = suffix or _DEFAULT_GROUPS[phase]
    return RowPhase(compute_ns, GroupCollective(collective, group, size_bytes))


def _unknown_token(token: str, phase: Phase) -> InputError:
    if folded(token).startswith("allreducealltoall"):
        return InputError(
            f"{quoted(token)} is two collectives in one column, which is not supported",
            "Write ALLREDUCE and ALLTOALL in two rows",
        )
    spellings = {key: _token(*meaning) for key, meaning in _TOKENS.items()} | {"none": _NONE}
    nearest = difflib.get_close_matches(folded(token)[:64], spellings, n=1)
    hint = f"Did you mean {spellings[nearest[0]]}? " if nearest else ""
    return InputError(
        f"unknown {phase} collective {quoted(token)}",
        f"{hint}Write {_NONE}, or one of {', '.join(item.name for item in Collective)} with an "
        "optional _EP, _DP_EP, _TP or _DP",
    )


def _has_unused_size(fields: list[str]) -> bool:
    """Whether a valid row gives a size beside NONE."""
    fields = fields[-_COLUMNS:]
    return any(
        fields[column + 1].upper() == _NONE and float(fields[column + 2]) > 0
        for column in _PHASE_COLUMNS.values()
    )


def write_workload(workload: Workload, path: StrPath) -> tuple[str, ...]:
    """Write `workload` to `path`, and return warnings about what SimAI would read differently.

    Raises
    ------
    InputError
        If SimAI's format cannot hold it, or the file cannot be written.

    Examples
    --------
    >>> import simflow
    >>> simflow.write_workload(simflow.collective_workload("allreduce", dp=16), "w.txt")
    ()
    """
    if not 1 <= len(workload.layers) <= MAX_ROWS:
        cause = f"a workload file holds from 1 to {MAX_ROWS:,} rows, not {len(workload.layers):,}"
        raise InputError(cause, path=path)
    with located(path):
        _check_checkpoints(workload)
    with atomic_write(path) as file:
        file.write(f"{_format_header(workload)}\n{len(workload.layers)}\n")
        file.writelines(f"{_format_row(layer)}\n" for layer in workload.layers)
    return _writing_warnings(workload.layers)


def _format_header(workload: Workload) -> str:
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
    return f"{_USUAL_KIND} {keys}"


def _format_list(rows: tuple[int, ...]) -> str:
    return " ".join(map(str, (len(rows), *rows)))


def _format_row(layer: WorkloadRow) -> str:
    fields: list[object] = [_writable_name(layer.name), -1]
    for phase, work in layer.phases.items():
        sent = work.communication
        token = _NONE if sent is None else _token(sent.collective, _suffix(sent, phase))
        fields += [work.compute_ns, token, 0 if sent is None else sent.size_bytes]
    return "\t".join(map(str, [*fields, layer.update_ns]))


def _suffix(communication: GroupCollective, phase: Phase) -> Group | None:
    return None if communication.group is _DEFAULT_GROUPS[phase] else communication.group


def _writable_name(name: str) -> str:
    """The name as one field that does not start a comment."""
    field = "".join(c if c.isprintable() and c != " " else "_" for c in name)
    return f"_{field}" if not field or field.startswith("#") else field


def _writing_warnings(layers: Sequence[WorkloadRow]) -> tuple[str, ...]:
    """Where SimAI, or simflow itself, would read the written rows differently."""
    ignored: dict[str, None] = {}
    suffixed: dict[str, None] = {}
    for layer in layers:
        for phase, work in layer.phases.items():
            if (sent := work.communication) is None:
                continue
            if sent.collective in _NOT_IN_SIMAI:
                ignored[sent.collective.name] = None
            if _suffix(sent, phase) in (Group.TP, Group.DP):
                suffixed[_token(sent.collective, sent.group)] = None
    warnings = []
    if ignored:
        warnings.append(
            f"SimAI ignores {', '.join(ignored)} and counts no time for it; simflow simulates it."
        )
    if suffixed:
        warnings.append(
            f"Only simflow reads the group suffix of {', '.join(suffixed)}. SimAI runs TP "
            "collectives only in the fwd and ig columns, and DP ones only in wg."
        )
    renamed = [layer.name for layer in layers if _writable_name(layer.name) != layer.name]
    if renamed:
        warnings.append(
            f"A row's name must be one word, so {counted(len(renamed), 'name')} changed, such as "
            f"{quoted(renamed[0])} to {quoted(_writable_name(renamed[0]))}."
        )
    return tuple(warnings)
