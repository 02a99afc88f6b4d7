import contextlib
import io
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simflow.errors import InputError
from simflow.measure.logs import measurement as limits
from simflow.measure.logs.reading import read_logs
from tests.damage import QUICK, damaged, result_or_clear_error
from tests.measure.nccl_logs import INFO, Log, read_all, read_one, times

LOG = Log(ranks=2)
TABLE = "# gpus: 8\n# collective: reduce\nbytes;time_us\n1.024;12,5\n16M;1.234,5\n"
SAMPLES = [LOG.text(), Log("allgather", 2, era=2017).text() * 2, LOG.json(), TABLE]
DAMAGE = ["", "\n", " ", "0", "-", ".", ",", '"', "#", "nan", "e308", "9" * 5000, "\u00b2", INFO]


def read_measurements(path):
    return read_logs([path]).measurements


@pytest.mark.parametrize("text", SAMPLES[2:] + SAMPLES[:1], ids=["json", "csv", "text"])
@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_the_extension_does_not_matter(tmp_path, text, name):
    assert read_one(tmp_path, text, name=name).path == str(tmp_path / name)


def test_stdin(monkeypatch):
    data = LOG.text().replace("\n", "\r\n").encode("utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    (run,) = read_measurements("-")
    assert times(run) == LOG.expected()


def test_a_folder_is_read_in_order_and_names_what_it_skips(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "z.log").write_text(LOG.text())
    (tmp_path / "b.csv").write_text(TABLE)
    (tmp_path / "c.csv").write_text("bytes,time_us\n8,nan\n")
    (tmp_path / "core").write_bytes(b"\x7fELF\0\0\1")
    os.mkfifo(tmp_path / "pipe")
    first, second = read_measurements(tmp_path)
    assert [Path(run.path).name for run in (first, second)] == ["z.log", "b.csv"]
    warnings = " ".join(first.warnings)
    assert all(text in warnings for text in ("c.csv (line 2: 'nan'", "core (", "pipe ("))
    assert second.warnings == ()


def test_a_folder_with_no_measurement(tmp_path):
    (tmp_path / "notes.md").write_text("hello")
    with pytest.raises(InputError, match="no file in this folder holds a measurement"):
        read_measurements(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"), [("", "it is empty"), ("name,value\n8,1\n", "it holds no measurement")]
)
def test_a_file_with_no_measurement(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"out\.txt: {cause}.*bytes and time_us"):
        read_all(tmp_path, text)


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="cannot read it"):
        read_measurements(tmp_path / "absent")


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate((limits.MAX_FILE_MIB << 20) + 1)
    with pytest.raises(InputError, match="over the limit"):
        read_measurements(tmp_path / "big")


@pytest.mark.parametrize(
    ("line", "count", "noun"),
    [
        ("\n", limits.MAX_LINES, "lines"),
        ("8 2 float\n", limits.MAX_ROWS, "rows"),
        ("nThread 1 nGpus 1\n", limits.MAX_RUNS, "runs"),
    ],
)
def test_counts_over_a_limit_are_refused(tmp_path, line, count, noun):
    with pytest.raises(InputError, match=f"over {count:,} {noun}"):
        read_all(tmp_path, line * (count + 1))


@pytest.mark.parametrize(
    "unit", [" ", "1", "1 ", "[", "(", "a_", "Rank 1 ", "NCCL_A=", 'NCCL_A="', ":1", "#", "bytes,"]
)
def test_long_lines_take_no_time(tmp_path, unit):
    line = unit * (90_000 // len(unit))
    lines = [*LOG.heading(), *LOG.rows(), line, f"{line} NCCL INFO  {line[:900]}", f"{line}_perf"]
    started = time.process_time()
    assert times(read_one(tmp_path, lines)) == LOG.expected()
    assert time.process_time() - started < 2


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(
    text=st.sampled_from(SAMPLES),
    edits=st.lists(
        st.tuples(st.integers(0, 999), st.integers(0, 12), st.sampled_from(DAMAGE)), max_size=5
    ),
)
def test_damage_gives_an_input_error_or_a_sound_result(tmp_path_factory, text, edits):
    for place, removed, inserted in edits:
        start = len(text) * place // 1000
        text = text[:start] + inserted + text[start + removed :]
    with contextlib.suppress(InputError):
        for run in read_all(tmp_path_factory.getbasetemp(), text):
            sizes = [size.size_bytes for size in run.sizes]
            assert sizes == sorted(set(sizes))
            assert sizes[0] > 0
            assert all(0 < size.time_us < math.inf for size in run.sizes)
            assert run.gpus is None or run.gpus > 0
            assert len(run.host_of_rank) in (0, run.gpus)


@pytest.mark.parametrize("text", SAMPLES, ids=["text", "two old runs", "json", "csv"])
@QUICK
@given(data=st.data())
def test_damaged_bytes_give_a_clear_error_or_real_times(tmp_path_factory, text, data):
    path = tmp_path_factory.getbasetemp() / "damaged"
    for run in result_or_clear_error(read_measurements, path, data.draw(damaged(text))) or ():
        assert run.sizes
        assert all(limits.is_valid_time(size.time_us) for size in run.sizes)


def test_json_over_the_limit_is_not_decoded(tmp_path):
    with pytest.raises(InputError, match=f"over {limits.MAX_JSON_VALUES:,} values"):
        read_all(tmp_path, '{"results": [' + "," * (limits.MAX_JSON_VALUES + 1))


def test_reading_imports_nothing_heavy():
    heavy = "{'numpy', 'pandas', 'pydantic'} & set(sys.modules)"
    code = f"import sys, simflow.measure.logs.reading; sys.exit(bool({heavy}))"
    subprocess.run([sys.executable, "-c", code], check=True)
