"""The JSON that nccl-tests writes with `-J`, also when the run died while writing it."""

import json
import math
import re

from simflow.errors import InputError
from simflow.measure.logs.invocation import (
    Invocation,
    MeasuredTime,
    Rank,
    Rounded,
    Row,
    SizeRange,
    flag_options,
    version_name,
)
from simflow.measure.logs.measurement import MAX_GPUS, MAX_JSON_VALUES, MAX_ROWS, check_count
from simflow.units import MAX_SIZE_BYTES

# Pasted JSON may have a Markdown fence around it or a comment above it.
_START = re.compile(r'(?:\s*+(?:```|//|#)[^\n]*+){0,20}+\s*+(?=\{\s*+")')
_RESULTS = re.compile(r'"results"\s*+:\s*+\[')
_SEPARATOR = re.compile(r"\s*+,?\s*+")
_OPTION_BY_KEY = {
    "nthreads": "threads",
    "ngpus": "gpus_per_thread",
    "warmup_iters": "warmup_iterations",
    "aggregated_iterations": "aggregated",
    "iterations": "iterations",
    "graph": "graph",
    "blocking_collectives": "blocking",
    "blocking": "blocking",
    "local_register": "registration",
    "unalign": "unaligned",
}
_FIX = "Give the file that nccl-tests wrote with -J, or its text output"
# Numbers stay text: their last digit tells how far they were rounded.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, strict=False)


def is_json(text: str) -> bool:
    return _START.match(text) is not None


def read_json_log(text: str) -> Invocation:
    # Decoded, a value can take thirty times the memory of its text.
    check_count(text.count(","), MAX_JSON_VALUES, "values")
    run = Invocation(shows_settings=True)
    start = opening.end() if (opening := _START.match(text)) else 0
    body = "\n" * text.count("\n", 0, start) + text[start:].rstrip().removesuffix("```")
    document = _decode(body, run.warnings)
    if not isinstance(document.get("results"), list):
        raise InputError("this JSON has no list of `results`, so it is not from nccl-tests", _FIX)
    results = _list(document["results"])
    check_count(len(results), MAX_ROWS, "rows")
    run.has_ended = not run.warnings
    _read_command(document, run)
    _read_config(_object(document.get("config")), run)
    for number, result in enumerate(results, start=1):
        _read_result(number, _object(result), run)
    bounds = _object(document.get("out_of_bounds"))
    run.wrong_results |= bool(_integer(bounds.get("count"))) or _integer(bounds.get("okay")) == 0
    return run


def _decode(text: str, warnings: list[str]) -> dict[str, object]:
    try:
        try:
            return _object(_DECODER.decode(text))
        except json.JSONDecodeError as error:
            document = _salvage(text) if _is_cut_off(error) else None
            if document is None:
                state = "cut off before its first result" if _is_cut_off(error) else "not valid"
                cause = f"the JSON is {state} ({error.msg.removesuffix(' at').lower()})"
                raise InputError(cause, _FIX, line=error.lineno) from None
    except RecursionError:
        raise InputError("the JSON is nested too deeply", _FIX) from None
    warnings.append("The JSON is cut off; only the results that are whole are read.")
    return document


def _is_cut_off(error: json.JSONDecodeError) -> bool:
    rest = error.doc[error.pos :]
    return error.msg.startswith("Unterminated") or not any(mark in rest for mark in "{}[]")


def _salvage(text: str) -> dict[str, object] | None:
    """The document up to its last whole result."""
    opening = _RESULTS.search(text)
    if opening is None:
        return None
    results: list[object] = []
    position = opening.end()
    try:
        document = _object(_DECODER.decode(text[:position] + "]}"))
    except json.JSONDecodeError:
        return None
    while len(results) <= MAX_ROWS and (gap := _SEPARATOR.match(text, position)):
        try:
            result, position = _DECODER.raw_decode(text, gap.end())
        except json.JSONDecodeError:
            break
        results.append(result)
    return document | {"results": results} if results else None


def _read_command(document: dict[str, object], run: Invocation) -> None:
    arguments = [_text(argument) for argument in _list(document.get("args"))]
    if arguments:
        run.program = arguments[0].rpartition("/")[2] or None
        run.options = flag_options(arguments[1:])
    environment = document.get("env")
    variables = [_text(entry).partition("=")[::2] for entry in _list(environment)]
    variables += [(name, _text(value)) for name, value in _object(environment).items()]
    run.nccl_settings = {name: value for name, value in variables if name.startswith("NCCL_")}
    version = document.get("nccl_version")
    code = _integer(version)
    run.nccl_version = version_name(code) if code else _text(version) or None


def _read_config(config: dict[str, object], run: Invocation) -> None:
    for key, option in _OPTION_BY_KEY.items():
        if (value := _integer(config.get(key))) is not None:
            run.options[option] = value
    most_bytes, factor, step_bytes = (
        _integer(config.get(key)) for key in ("maximum_bytes", "step_factor", "step_bytes")
    )
    run.size_range = SizeRange(most_bytes, factor or 1, step_bytes or 0) if most_bytes else None
    for device in map(_object, _list(config.get("devices"))):
        number, host = _integer(device.get("rank")), _text(device.get("hostname"))
        if number is not None and number >= 0 and host:
            check_count(number + 1, MAX_GPUS, "ranks")
            group, pid = _integer(device.get("group")), _integer(device.get("pid"))
            index, name = _integer(device.get("device")), _text(device.get("device_info"))
            place = None if index is None else (index, _text(device.get("device_hex")))
            run.add_rank(number, Rank(host, group, pid, name, place))
    # nccl-tests lists only the first GPU of each process.
    count = run.ranks_per_process
    if all(number % count == 0 for number in run.ranks):
        check_count(len(run.ranks) * count, MAX_GPUS, "ranks")
        run.ranks = {n + more: rank for n, rank in run.ranks.items() for more in range(count)}


def _read_result(number: int, result: dict[str, object], run: Invocation) -> None:
    size_bytes = _integer(result.get("size"))
    if size_bytes is None or not 0 <= size_bytes <= MAX_SIZE_BYTES:
        raise InputError(f"result {number} has no valid `size`", _FIX)
    if size_bytes == 0:
        return
    groups = [_object(result.get(key)) for key in ("out_of_place", "in_place")]
    if any("cpu_time" in group and "time" not in group for group in groups):
        run.options["cpu_time"] = 1
    row = Row(
        None,
        size_bytes,
        _integer(result.get("count")) or 0,
        _text(result.get("type")).lower(),
        _text(result.get("redop")).lower() or None,
        _integer(result.get("root")),
        _timing(groups[0]),
        _timing(groups[1]),
    )
    if not row.timings:
        raise InputError(f"result {number} has neither `out_of_place` nor `in_place`", _FIX)
    run.wrong_results |= any((timing.check or 0) > 0 for timing in row.timings)
    run.rows.append(row)


def _timing(group: dict[str, object]) -> MeasuredTime | None:
    if not group:
        return None
    values = (group.get("time", group.get("cpu_time")), group.get("alg_bw"), group.get("bus_bw"))
    time_us, algbw_gbs, busbw_gbs = (Rounded.parse(_text(value)) for value in values)
    wrong = Rounded.parse(_text(group.get("nwrong"))).value
    return MeasuredTime(time_us, algbw_gbs, busbw_gbs, None if math.isnan(wrong) else wrong)


def _object(value: object) -> dict[str, object]:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _text(value: object) -> str:
    # JSON can spell half of a surrogate pair, which no terminal or file would take.
    return value.encode(errors="replace").decode().strip() if isinstance(value, str) else ""


def _integer(value: object) -> int | None:
    """A whole number, or 0 or 1 for a truth value, which nccl-tests may write as a string."""
    if value in (True, False, "true", "false"):
        return int(value in (True, "true"))
    number = Rounded.parse(_text(value)).value
    return int(number) if number.is_integer() else None
