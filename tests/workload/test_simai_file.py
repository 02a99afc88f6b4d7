import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simflow.errors import InputError
from simflow.names import Collective, Group
from simflow.units import MAX_SIZE_BYTES
from simflow.workload.simai import file as simai_file
from simflow.workload.simai.file import read_workload, write_workload
from simflow.workload.simai.layers import (
    ROW_GROUPS,
    GroupCollective,
    RowPhase,
    Workload,
    WorkloadRow,
)
from tests.damage import QUICK, damaged, result_or_clear_error

KIND = "HYBRID_TRANSFORMER_FWD_IN_BCKWD"
HEADER = (
    f"{KIND} model_parallel_NPU_group: 2 ep: 4 pp: 3 vpp: 5 ga: 6 all_gpus: 48 "
    "checkpoints: 0 checkpoint_initiates: 0 pp_comm: 4096"
)
CLEAN = (
    f"{HEADER}\n"
    "2\n"
    "dense\t-1\t10\tALLGATHER\t4\t20\tREDUCESCATTER\t0\t30\tALLREDUCE\t8589934592\t100\n"
    "experts\t-1\t11\tALLTOALL_EP\t1024\t21\tNONE\t0\t31\tALLGATHER_DP_EP\t2048\t0\n"
)
OTHER_KINDS = [
    *("DATA", "MODEL", "MICRO", "DISTRIBUTED_INFERENCE", "HYBRID_DATA_MODEL", "HYBRID_MODEL_DATA"),
    *("HYBRID_DLRM", "HYBRID_DLRM_ENHANCED", "HYBRID_CUSTOMIZED"),
]


def phase(compute_ns, collective, group, size_bytes):
    return RowPhase(compute_ns, GroupCollective(Collective(collective), Group(group), size_bytes))


EXPECTED = Workload(
    layers=(
        WorkloadRow(
            "dense",
            phase(10, "allgather", "tp", 4),
            phase(20, "reducescatter", "tp", 0),
            phase(30, "allreduce", "dp", 1 << 33),
            100,
        ),
        WorkloadRow(
            "experts",
            phase(11, "alltoall", "ep", 1024),
            RowPhase(21),
            phase(31, "allgather", "dp-ep", 2048),
        ),
    ),
    gpus=48,
    tp=2,
    ep=4,
    pp=3,
    layers_per_stage=5,
    micro_batches=6,
    pipeline_send_bytes=4096,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("workload") / "workload.txt"


@pytest.fixture(scope="module")
def read(path):
    def read_text(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_workload(path)

    return read_text


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "crlf and bom": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "spaces": CLEAN.replace("\t", "   "),
    "lower case": CLEAN.lower(),
    "blank lines": "\n" + CLEAN.replace("\n", "\t\t\n\n"),
    "no last newline": CLEAN.rstrip(),
    "comments": f"# {HEADER}\n" + CLEAN.replace("\n", " # note\n"),
    "fence": f"```\n{CLEAN}```\n",
    "title and log": f"Model A\n{KIND} test\n{CLEAN}wrote 2 rows of allreduce\ndone\n",
    "no colons": CLEAN.replace(":", ""),
    "no space after colons": CLEAN.replace(": ", ":"),
    "space before colons": CLEAN.replace(": ", " : "),
    "full-width colons": CLEAN.replace(": ", "\uff1a"),
    "padded by a spreadsheet": CLEAN.replace("\n2\n", "\t" * 11 + "\n2" + "\t" * 11 + "\n"),
    "keys in another order": CLEAN.replace(" ga: 6", "").replace(KIND, f"{KIND} ga: 6"),
    "float pp_comm": CLEAN.replace("4096", "4096.75"),
    "float sizes": CLEAN.replace("1024", "1024.0").replace("2048", "2.048E+03"),
    "other spellings": CLEAN.replace("ALLREDUCE", "ALL_REDUCE").replace("_DP_EP", "-dp-ep"),
    "explicit groups": CLEAN.replace("ALLREDUCE", "ALLREDUCE_DP").replace("SCATTER", "SCATTER_TP"),
    "the shorter kind": CLEAN.replace(KIND, "HYBRID_TRANSFORMER"),
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_files_as_people_save_them(read, path, form):
    workload = read(SAME_AS_CLEAN[form])
    assert workload == EXPECTED
    assert (workload.path, workload.warnings) == (str(path), ())


def test_writes_simais_layout(path):
    assert write_workload(EXPECTED, path) == ()
    assert path.read_bytes() == CLEAN.encode()


def test_missing_keys_have_defaults(read):
    workload = read(CLEAN.replace(HEADER, f"{KIND} model_parallel_NPU_group: 2"))
    assert workload == Workload(EXPECTED.layers, gpus=None, tp=2)


@pytest.mark.parametrize("name", ["layer#1", "block 2 MLP", "注意", "NONE", "7"])
def test_row_names(read, name):
    assert read(CLEAN.replace("experts", name)).layers[1] == dataclasses.replace(
        EXPECTED.layers[1], name=name
    )


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("ga: 6", "ga: 6 all_gpu: 8", "'all_gpu' is unknown and ignored. Did you mean all_gpus?"),
        *((KIND, kind, f"kind {kind} is not modelled") for kind in OTHER_KINDS),
        ("NONE\t0", "NONE\t64", "1 row, first on line 4"),
    ],
)
def test_what_is_ignored_gets_a_warning(read, old, new, words):
    workload = read(CLEAN.replace(old, new))
    assert workload == EXPECTED
    (warning,) = workload.warnings
    assert words in warning


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_an_astra_sim_header_needs_no_keys(read, kind):
    workload = read(CLEAN.replace(HEADER, kind))
    assert workload == Workload(EXPECTED.layers, gpus=None)
    assert "so TP is 1" in workload.warnings[0]


def test_customized_rows_may_end_in_their_own_kind(read):
    text = CLEAN.replace(KIND, "HYBRID_CUSTOMIZED").replace("\t100\n", "\t100\tDATA\n")
    assert read(text) == EXPECTED


@pytest.mark.parametrize("size_bytes", [0, 1, 3, 4095, 36000, 1 << 31, (1 << 32) + 1, 1 << 50])
def test_sizes_are_kept_as_given(read, size_bytes):
    row = "a -1" + f" 0 ALLREDUCE {size_bytes}" * 3 + " 0"
    workload = read(f"{KIND} model_parallel_NPU_group: 8 pp_comm {size_bytes}.0\n1\n{row}")
    sizes = [work.communication.size_bytes for work in workload.layers[0].phases.values()]
    assert [*sizes, workload.pipeline_send_bytes] == [size_bytes] * 4


@pytest.mark.parametrize(
    ("token", "collective", "groups"),
    [
        ("BROADCAST", "broadcast", ["tp", "tp", "dp"]),
        ("ALLTOALL_EP", "alltoall", ["ep"] * 3),
        ("ALLREDUCE_DP_EP", "allreduce", ["dp-ep"] * 3),
    ],
)
def test_a_suffix_names_one_group_in_every_column(read, token, collective, groups):
    workload = read(f"{KIND} model_parallel_NPU_group: 1\n1\na -1" + f" 0 {token} 8" * 3 + " 0")
    assert workload.layers == (
        WorkloadRow("a", *(phase(0, collective, group, 8) for group in groups)),
    )


@pytest.mark.parametrize(
    ("count", "extra", "words"),
    [
        (11, "", "line 2: the row count is '11'. It must be from 0 to 10"),
        (2, "a -1\n" * 7 + "done\n", "line 2: .* 2 declared and 10 found"),
        (2, "a -1\n" * 8, "more rows than the limit of 10"),
        (2, "\n" * 40, "limit of 40 lines"),
    ],
)
def test_rows_past_a_count_or_a_limit_are_not_parsed(read, monkeypatch, count, extra, words):
    monkeypatch.setattr(simai_file, "MAX_ROWS", 10)
    monkeypatch.setattr(simai_file, "MAX_LINES", 40)
    with pytest.raises(InputError, match=words):
        read(CLEAN.replace("\n2\n", f"\n{count}\n") + CLEAN.splitlines(True)[-1] + extra)


def test_checkpoints_are_kept(read):
    lists = "checkpoints: 2 0 1 checkpoint_initiates: 1 1"
    workload = read(CLEAN.replace("checkpoints: 0 checkpoint_initiates: 0", lists))
    assert (workload.checkpoints, workload.checkpoint_initiates) == ((0, 1), (1,))
    assert workload.warnings == ()


def test_a_row_cannot_name_the_pipeline_group():
    with pytest.raises(InputError, match="cannot run on the pp group"):
        phase(0, "sendrecv", "pp", 8)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("\n2\n", "\n6\n", 2, "6 declared and 2 found"),
        ("\n2\n", "\n1\n", 2, "1 declared and 2 found"),
        ("\n2\n", "\n2.5\n", 2, "'2.5'"),
        ("\n2\n", "\n", 2, "row count should follow the header"),
        (" ga: 6", "\nga: 6", 2, "header on one line"),
        (f"{HEADER}\n", "", 2, "no header"),
        (KIND, "HYBRID_TRANSFORMR", 1, "'HYBRID_TRANSFORMR'"),
        (HEADER, "PIPELINE", 1, "'PIPELINE'"),
        ("\t100\n", "\t100\tDATA\n", 3, "13 columns"),
        ("model_parallel_NPU_group", "tp", 1, "no model_parallel_NPU_group (it has 'tp'"),
        ("ep: 4", "ep: 0", 1, "ep is '0'"),
        ("ep: 4", "ep: four", 1, "ep is 'four'"),
        ("ep: 4", "ep: 4 ep: 2", 1, "ep twice"),
        ("48", "1,048", 1, "no separators"),
        (": 4096", ":", 1, "pp_comm has no value"),
        (": 4096", ": -0.5", 1, "'-0.5'"),
        ("checkpoints: 0", "checkpoints: 2 0", 1, "2 declared and 1 found"),
        ("checkpoints: 0", "checkpoints: 1 2", 1, "checkpoints names row 2"),
        ("initiates: 0", "initiates: 2 0 7", 1, "checkpoint_initiates names row 7"),
        ("ALLTOALL_EP", "SENDRECV_PP", 4, "unknown fwd collective 'SENDRECV_PP'"),
        ("\t100\n", "\n", 3, "11 columns where 12 are needed"),
        ("\t100\n", "\n100\t", 3, "11 columns"),
        ("\t100\n", "\t100\t", 3, "24 columns"),
        ("\t100\n", "\t100\nnext layer\n", 4, "'next layer' is not a row"),
        ("ALLREDUCE", "ALLREDUSE", 3, "'ALLREDUSE'. Did you mean ALLREDUCE?"),
        ("ALLREDUCE", "ALLREDUCEALLTOALL", 3, "two collectives"),
        ("NONE", "NON", 4, "Did you mean NONE?"),
        ("1024", "-1024", 4, "fwd size is '-1024'"),
        ("1024", "1.5", 4, "not a whole number"),
        ("1024", "16M", 4, "no unit"),
        ("1024", "nan", 4, "'nan'"),
        ("1024", "1e999", 4, str(MAX_SIZE_BYTES)),
        ("\t21\t", "\t21.000\t", 4, "Write 21 or 21000"),
    ],
)
def test_damage_is_named_with_its_line(read, path, old, new, line, words):
    with pytest.raises(InputError) as raised:
        read(CLEAN.replace(old, new))
    assert (raised.value.path, raised.value.line) == (path, line)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    "extra", ["last -1 5", "last,-1,1,NONE,0,1,NONE,0,1,NONE,0,1", "last 1 ALLREDUCE 64 1", CLEAN]
)
def test_a_damaged_row_past_the_count_is_not_noise(read, extra):
    with pytest.raises(InputError, match="line 5"):
        read(CLEAN + extra)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no header"),
        (HEADER, "the file ends"),
        (f"{HEADER}\n0\n", "no rows"),
        ("comm_type,comm_group,msg_size\nCommType.reduce,CommGroup.all,8\n", "AICB's replay CSV"),
        ("File name, Expose DP comm, Expose DP_EP comm\n", "SimAI's results"),
        ("2 2 0 0 1 H100\n\n0 1 400Gbps 1us 0\n", "is a SimAI topology, not a workload"),
        ("9 1 0 8 0 H100\n1 2 3 4 5 6 7 8\n", "is a SimAI topology, not a workload"),
    ],
)
def test_other_files_are_named(read, text, words):
    with pytest.raises(InputError, match=words):
        read(text)


@pytest.mark.parametrize(
    ("layer", "written", "words"),
    [
        (
            WorkloadRow("a", phase(0, "broadcast", "ep", 8)),
            "\tBROADCAST_EP\t",
            "SimAI ignores BROADCAST",
        ),
        (WorkloadRow("a", phase(0, "allreduce", "dp", 8)), "\tALLREDUCE_DP\t", "ALLREDUCE_DP"),
        (WorkloadRow("a", weight_gradient=phase(0, "alltoall", "tp", 8)), "L_TP\t", "ALLTOALL_TP"),
        (WorkloadRow("#my layer"), "\n_#my_layer\t", "one word"),
    ],
)
def test_writing_what_simai_cannot_read_gets_a_warning(path, layer, written, words):
    (warning,) = write_workload(Workload((layer,), gpus=8), path)
    assert words in warning
    assert written in path.read_text()


def test_an_empty_workload_is_not_written(tmp_path):
    with pytest.raises(InputError, match="not 0"):
        write_workload(Workload((), gpus=8), tmp_path / "empty.txt")
    assert not list(tmp_path.iterdir())


counts, sizes, times = st.integers(1, 1 << 20), st.integers(0, 1 << 50), st.integers(0, 10**15)
communications = st.builds(
    GroupCollective, st.sampled_from(Collective), st.sampled_from(ROW_GROUPS), sizes
)
phases = st.builds(RowPhase, times, st.none() | communications)
layers = st.builds(WorkloadRow, st.text("az09_-.`é", min_size=1), phases, phases, phases, times)


def workloads_of(rows):
    indices = st.lists(st.integers(0, len(rows) - 1), max_size=3).map(tuple)
    layout = (st.none() | counts, *[counts] * 5)
    return st.builds(Workload, st.just(tuple(rows)), *layout, sizes, indices, indices)


workloads = st.lists(layers, min_size=1, max_size=3).flatmap(workloads_of)


@QUICK
@given(workloads)
def test_write_then_read_is_the_identity(path, workload):
    write_workload(workload, path)
    assert read_workload(path) == workload


@settings(QUICK, max_examples=150)
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 12),
    st.text("019 \n#.-e:,²", max_size=6) | st.text(max_size=4) | st.just("9" * 5000),
)
def test_a_damaged_file_gives_an_input_error_or_all_its_rows(read, start, cut, inserted):
    try:
        workload = read(CLEAN[:start] + inserted + CLEAN[start + cut :])
    except InputError:
        return
    assert len(workload.layers) == 2


@QUICK
@given(damaged(CLEAN))
def test_damaged_bytes_give_a_clear_error_or_a_workload_that_can_be_written(path, data):
    if workload := result_or_clear_error(read_workload, path, data):
        write_workload(workload, path)
        rows = [layer.phases for layer in read_workload(path).layers]
        assert rows == [layer.phases for layer in workload.layers]
