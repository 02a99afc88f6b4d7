import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simflow import units
from simflow.errors import InputError

QUICK = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_size, 0, 0),
        (units.parse_size, "64K", 65536),
        (units.parse_size, " 16 mib ", 16 << 20),
        (units.parse_size, "1.5G", 3 << 29),
        (units.parse_size, "1GB", 10**9),
        (units.parse_size, "1e6", 10**6),
        (units.parse_size, "1P", units.MAX_SIZE_BYTES),
        (units.parse_speed_gbps, 400, 400),
        (units.parse_speed_gbps, "400G", 400),
        (units.parse_speed_gbps, "400GBPS", 400),
        (units.parse_speed_gbps, "400Gb/s", 400),
        (units.parse_speed_gbps, "50GB/s", 400),
        (units.parse_speed_gbps, "50GBps", 400),
        (units.parse_speed_gbps, "100Mbit/s", 0.1),
        (units.parse_speed_gbps, "1GiB/s", 8.589934592),
        (units.parse_time_us, "0.0005ms", 0.5),
        (units.parse_time_us, "25NS", 0.025),
        (units.parse_time_us, "2µs", 2),
        (units.parse_time_us, "3", 3),
    ],
)
def test_parsing(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (units.parse_size, ["", "-1", "2P", "1,024", "16Q", "nan", "1.5", "0.0001K", "1e999"]),
        (units.parse_speed_gbps, ["0", "-4", "inf", "400Gpbs", "1e99", "1e-999", True]),
        (units.parse_time_us, ["", "-1ms", "1e7s", "1 fortnight"]),
    ],
)
def test_bad_values_are_quoted(parse, texts):
    for text in texts:
        with pytest.raises(InputError, match=f"'{text}'"):
            parse(text)


def test_size_ladder():
    assert units.size_ladder("1K", "20K", 4) == [1024, 4096, 16384]
    assert units.size_ladder(1, 4, 1.1) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "ladder", [(0, 8, 2), (8, 4, 2), (1, 8, 1), (1, 8, float("nan")), (1, "1G", 1.00001)]
)
def test_a_ladder_that_would_not_end_is_an_error(ladder):
    with pytest.raises(InputError):
        units.size_ladder(*ladder)


def test_formatting():
    assert [units.format_size(n) for n in (0, 1536, 16 << 20)] == ["0 B", "1.5 KiB", "16 MiB"]
    assert [units.format_time(t) for t in (1.5, 2e4, 3e7)] == ["1.50 us", "20.000 ms", "30.000 s"]
    assert (units.format_speed(2880.0), units.format_decimal(0.025, -3)) == ("2880Gbps", "0.000025")
    assert (units.counted(1, "GPU"), units.counted(2048, "GPU")) == ("1 GPU", "2,048 GPUs")
    assert (units.bandwidth_gbs(10**9, 1e6), units.bandwidth_gbs(8, 0)) == (1, 0)


@QUICK
@given(st.floats(units.MIN_SPEED_GBPS, units.MAX_SPEED_GBPS), st.floats(0, 1e12))
def test_written_values_read_back_equal(gbps, time_us):
    assert units.parse_speed_gbps(units.format_speed(gbps)) == gbps
    assert units.parse_time_us(f"{units.format_decimal(time_us, -3)}ms") == time_us
