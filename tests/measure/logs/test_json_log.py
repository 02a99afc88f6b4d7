import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simflow.errors import InputError
from tests.damage import QUICK
from tests.measure.nccl_logs import MIB, PROGRAMS, Log, read_all, read_one, times

LOG = Log(ranks=16)


def test_reads_what_the_file_states(tmp_path):
    run = read_one(tmp_path, LOG.json())
    assert (run.collective, run.gpus, run.nccl_version) == ("allreduce", 16, "2.29.2")
    assert times(run)[0] == (MIB, 26.990507, 26.180791)
    assert run.host_of_rank == ("node0",) * 8 + ("node1",) * 8
    assert run.nccl_settings == {"NCCL_ALGO": "Ring"}
    assert (run.assumptions, run.warnings, run.wrong_results) == ((), (), False)


@pytest.mark.parametrize("collective", PROGRAMS)
def test_a_renamed_program_is_identified_by_its_results(tmp_path, collective):
    document = Log(collective, groups=2).document() | {"args": ["./bench"]}
    run = read_one(tmp_path, json.dumps(document))
    assert (run.collective, run.gpus, run.groups, run.warnings) == (collective, 16, 2, ())


def test_a_file_cut_anywhere_gives_whole_results_or_an_error(tmp_path):
    text = Log(ranks=2).json()
    whole = times(read_one(tmp_path, text))
    end_of_first = text.index("}", text.index("}", text.index('"in_place"')) + 1)
    for end in range(5, len(text), 3):
        if end <= end_of_first:
            with pytest.raises(InputError, match="cut off"):
                read_all(tmp_path, text[:end])
        else:
            run = read_one(tmp_path, text[:end])
            assert times(run) == whole[: len(run.sizes)]
            assert "cut off" in run.warnings[0]


@pytest.mark.parametrize("bad", ['"nan"', "NaN", "-Infinity", "0", "-1.5", "null", "true", "[]"])
def test_a_bad_time_is_left_out(tmp_path, bad):
    run = read_one(tmp_path, LOG.json().replace("26.990507", bad))
    assert times(run)[0] == (MIB, None, 26.180791)


def test_json_pasted_from_a_page(tmp_path):
    assert read_one(tmp_path, f"```json\n// two servers\n{LOG.json()}\n```\n").gpus == 16


def test_cpu_time_and_wrong_results_are_named(tmp_path):
    run = read_one(tmp_path, LOG.json().replace('"time"', '"cpu_time"').replace("true", "false"))
    assert "CPU time" in run.warnings[0]
    assert run.wrong_results


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"name": "x"}', "not from nccl-tests"),
        ('{"results": []}', "nothing to compare"),
        ('{"results": [{"size": -1}]}', "result 1 has no valid `size`"),
        ('{"results": [{"size": 8}]}', "result 1 has neither"),
        ('{"a": 1,\n"b" 2, "results": []}', "line 2: the JSON is not valid"),
        ('{"a": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=["other", "empty", "size", "times", "syntax", "deep"],
)
def test_bad_json(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_all(tmp_path, text)


@QUICK
@given(
    log=st.builds(
        Log,
        collective=st.sampled_from(list(PROGRAMS)),
        ranks=st.integers(2, 24),
        requested=st.sets(st.integers(10, 40), min_size=1, max_size=4).map(
            lambda powers: tuple(1 << power for power in sorted(powers))
        ),
        latency_us=st.floats(1, 1e4),
        rate_gbs=st.floats(1, 900),
    ),
    indent=st.sampled_from([None, 1, "\t"]),
)
def test_what_is_written_reads_back(tmp_path_factory, log, indent):
    document = log.document()
    run = read_one(tmp_path_factory.getbasetemp(), json.dumps(document, indent=indent))
    assert (run.collective, run.gpus, run.warnings) == (log.collective, log.ranks, ())
    assert times(run) == [
        (result["size"], result["out_of_place"]["time"], result["in_place"]["time"])
        for result in document["results"]
    ]
