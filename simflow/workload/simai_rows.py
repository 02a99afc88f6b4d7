"""The rows of a SimAI workload file, to and from layers."""

import difflib
from collections.abc import Sequence
from functools import lru_cache

from simflow.errors import InputError, quoted
from simflow.names import Collective, Group, Phase, folded
from simflow.topology.simai_text import Line, is_number, parse_whole
from simflow.units import MAX_SIZE_BYTES, counted
from simflow.workload.trace import ROW_GROUPS, Communication, Layer, LayerPhase

MAX_TIME_NS = 10**15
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


def resembles_row(line: Line) -> bool:
    """True also for a damaged row, so that it is reported and not skipped as log output."""
    if "-1" in line.fields[1:2] + line.fields[-_COLUMNS:][1:2]:
        return True
    fields = line.loose_fields
    tokens = sum(folded(field) in _TOKENS or field.upper() == _NONE for field in fields)
    numbers = sum(map(is_number, fields))
    return tokens >= 2 or numbers >= (3 if tokens else 7)


def parse_row(fields: list[str]) -> Layer:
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
        _parse_phase(phase, *fields[column : column + 3])
        for phase, column in _PHASE_COLUMNS.items()
    )
    update_ns = parse_whole(fields[-1], "the update time", 0, MAX_TIME_NS)
    return Layer(fields[0], forward, input_gradient, weight_gradient, update_ns)


# A file repeats the same few phases for every layer and micro-batch.
@lru_cache(maxsize=1024)
def _parse_phase(phase: Phase, time: str, token: str, size: str) -> LayerPhase:
    compute_ns = parse_whole(time, f"the {phase} time", 0, MAX_TIME_NS)
    meaning = _TOKENS.get(folded(token))
    if meaning is None and token.upper() != _NONE:
        raise _unknown_token(token, phase)
    size_bytes = parse_whole(size, f"the {phase} size", 0, MAX_SIZE_BYTES)
    if meaning is None:
        return LayerPhase(compute_ns)
    collective, suffix = meaning
    group = suffix or _DEFAULT_GROUPS[phase]
    return LayerPhase(compute_ns, Communication(collective, group, size_bytes))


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


def has_unused_size(fields: list[str]) -> bool:
    """Whether a valid row gives a size beside NONE."""
    fields = fields[-_COLUMNS:]
    return any(
        fields[column + 1].upper() == _NONE and float(fields[column + 2]) > 0
        for column in _PHASE_COLUMNS.values()
    )


def format_row(layer: Layer) -> str:
    fields: list[object] = [_writable_name(layer.name), -1]
    for phase, work in layer.phases.items():
        sent = work.communication
        token = _NONE if sent is None else _token(sent.collective, _suffix(sent, phase))
        fields += [work.compute_ns, token, 0 if sent is None else sent.size_bytes]
    return "\t".join(map(str, [*fields, layer.update_ns]))


def _suffix(communication: Communication, phase: Phase) -> Group | None:
    return None if communication.group is _DEFAULT_GROUPS[phase] else communication.group


def _writable_name(name: str) -> str:
    """The name as one field that does not start a comment."""
    field = "".join(c if c.isprintable() and c != " " else "_" for c in name)
    return f"_{field}" if not field or field.startswith("#") else field


def writing_warnings(layers: Sequence[Layer]) -> tuple[str, ...]:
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
