"""Reads the output of perftest's `ib_write_bw`, which times one NIC sending to another."""

import re

from simflow.errors import InputError
from simflow.measure.logs.measurement import (
    MAX_ROWS,
    MeasuredSize,
    Measurement,
    check_count,
    is_valid_time,
)
from simflow.measure.logs.size_ladders import best_times
from simflow.names import Collective
from simflow.units import MAX_SIZE_BYTES, format_size

_HEADER = re.compile(r"#iterations\s++BW\s++peak\S++\s++BW\s++average\[([^\]]{1,20})\]", re.I)
_FIGURE = r"\d{1,12}[.,]\d{1,12}"
_ROW = re.compile(
    rf"(?<![\w.,])(\d{{1,16}})[ \t]++\d{{1,16}}[ \t]++{_FIGURE}[ \t]++({_FIGURE})[ \t]++{_FIGURE}"
)
_DEVICE = re.compile(r"\bDevice\s*+:\s*+(\S{1,100})", re.I)
_ADDRESS = re.compile(r"(local|remote) address: LID (0x[\da-f]{1,8})", re.I)
_ETHERNET = re.compile(r"Link type\s*+:\s*+Ethernet", re.I)
_DUAL_PORT = re.compile(r"Dual-port\s*+:\s*+ON", re.I)
# perftest's MB is 2^20 bytes.
_BYTES_PER_US = {"gb/sec": 125.0, "mb/sec": (1 << 20) / 1e6, "mib/sec": (1 << 20) / 1e6}
# Below this the NIC's message rate is the limit, which is not modelled.
_LEAST_BYTES = 64 << 10


def is_perftest_log(text: str) -> bool:
    return "#iterations" in text.lower() and _HEADER.search(text) is not None


def read_perftest_log(text: str, path: str) -> list[Measurement]:
    """A measurement for each table. A server's and its client's may be mixed, and count as one."""
    measurements, start, line = [], 0, 1
    headers = list(_HEADER.finditer(text))
    check_count(len(headers), MAX_ROWS, "tables")
    for header, end in zip(
        headers, [*(each.start() for each in headers[1:]), len(text)], strict=True
    ):
        if rows := list(_ROW.finditer(text, header.end(), end)):
            check_count(len(rows), MAX_ROWS, "rows")
            heading = text[start : header.start()]
            measurements.append(
                _measurement(heading, header[1], rows, path, line + heading.count("\n"))
            )
            line, start = line + text.count("\n", start, rows[-1].end()), rows[-1].end()
    if not measurements:
        raise InputError("the bandwidth test printed no rows", "Run it again")
    return measurements


def _measurement(
    heading: str, unit: str, rows: list[re.Match[str]], path: str, line: int
) -> Measurement:
    if unit.lower() not in _BYTES_PER_US:
        raise InputError("its unit is neither Gb/sec nor MB/sec", "Correct it", line=line)
    # These print the sum of both directions, or of both ports.
    ways = (1 + ("bidirectional" in heading.lower())) * (1 + bool(_DUAL_PORT.search(heading)))
    rates = ((int(row[1]), float(row[2].replace(",", ".")) / ways) for row in rows)
    timed = [(size, size / rate / _BYTES_PER_US[unit.lower()]) for size, rate in rates if rate]
    sizes = best_times(
        MeasuredSize(size, time_us)
        for size, time_us in timed
        if _LEAST_BYTES <= size <= MAX_SIZE_BYTES and is_valid_time(time_us)
    )
    if not sizes:
        raise InputError(
            f"no size of {format_size(_LEAST_BYTES)} or more was measured, and smaller ones do not "
            "show a link's speed",
            "Run it with -a, or with -s 1048576",
            line=line,
        )
    warnings = []
    if any(size < _LEAST_BYTES for size, _ in timed):
        warnings.append(
            f"Sizes under {format_size(_LEAST_BYTES)} show no link's speed and are left out."
        )
    if ways > 1:
        warnings.append(f"The figures are divided by {ways}, to give one port in one direction.")
    addresses = _ADDRESS.findall(heading.lower())
    if len({end for end, _ in addresses}) == 2 and len({lid for _, lid in addresses}) == 1:
        warnings.append("Both ends have the same LID, so the test crossed no cable or switch.")
    device = _DEVICE.search(heading)
    return Measurement(
        path=path,
        line=line,
        sizes=sizes,
        collective=Collective.SENDRECV,
        gpus=2,
        nic_under_test=device[1] if device else "a NIC",
        fabric_options={"nic_kind": "roce" if _ETHERNET.search(heading) else "ib"},
        warnings=tuple(warnings),
    )
