import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simflow import read_topology, summarize
from simflow.errors import InputError
from simflow.hardware.gpus import Architecture, catalogue
from simflow.names import Intra, NicKind
from simflow.topology.fabric import Cables, Fabric
from simflow.topology.formats import simai
from simflow.topology.formats.simai import MAX_TOPOLOGY_MIB, write_topology
from tests.damage import QUICK, damaged

# Two servers of two GPUs, an NVSwitch each, and one network switch.
CLEAN = (
    "7 2 2 1 8 H100\n"
    "4 5 6 \n"
    "0 4 2880Gbps 0.000025ms 0\n"
    "0 6 400Gbps 0.0005ms 0\n"
    "1 4 2880Gbps 0.000025ms 0\n"
    "1 6 400Gbps 0.0005ms 0\n"
    "2 5 2880Gbps 0.000025ms 0\n"
    "2 6 400Gbps 0.0005ms 0\n"
    "3 5 2880Gbps 0.000025ms 0\n"
    "3 6 400Gbps 0.0005ms 0\n"
)
LAST_LINK = "3 6 400Gbps 0.0005ms 0"
MESH_LINKS = "0 1 200Gbps 25ns 0\n0 2 200Gbps 25ns 0\n1 2 200Gbps 25ns 0\n"
ON_ONE_LINE = CLEAN.replace("\n", " ")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("topology") / "topo"


@pytest.fixture(scope="module")
def read(path):
    def read_text(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_topology(path)

    return read_text


def contents(fabric):
    cables = fabric.cables
    arrays = (fabric.node_kind, cables.ends, cables.gbps, cables.latency_us, cables.error_rate)
    return [(array.dtype, array.tolist()) for array in arrays], (
        fabric.gpus_per_server,
        fabric.gpu_type,
        fabric.nic_kind,
        fabric.intra,
        fabric.shared_nics_per_server,
        fabric.nvlink_domain,
    )


def test_reads_every_value(read, path):
    fabric = read(CLEAN)
    assert fabric.node_kind.tolist() == [0, 0, 0, 0, 1, 1, 2]
    assert fabric.cables.ends.tolist()[:3] == [[0, 4], [0, 6], [1, 4]]
    assert fabric.cables.gbps.tolist() == [2880, 400] * 4
    assert fabric.cables.latency_us.tolist() == [0.025, 0.5] * 4
    assert (fabric.gpus, fabric.servers, fabric.gpu_type) == (4, 2, catalogue()["H100"])
    assert (fabric.nic_kind, fabric.intra) == (NicKind.IB, Intra.SWITCH)
    assert (fabric.path, fabric.warnings) == (str(path), ())


def test_writes_simais_layout(read, tmp_path):
    write_topology(read(CLEAN), tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == CLEAN.encode()
    assert [file.name for file in tmp_path.iterdir()] == ["copy"]


SAME_AS_CLEAN = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "tabs": CLEAN.replace(" ", "\t"),
    "upper case": CLEAN.upper(),
    "lower case": CLEAN.lower(),
    "blank lines": "\n" + CLEAN.replace("\n", "  \n\n"),
    "no last newline": CLEAN.rstrip(),
    "comments": "# 1 2 3 4 5 6\n" + CLEAN.replace("\n", " # note\n") + "#0 1 1Gbps 1ms 0\n",
    "fence": f"```text\n{CLEAN}```\n",
    "title and log": f"Lab at 400Gbps 0.5us\nasw_switch_num: 1\n{CLEAN}all 8 links are written\n",
    "wrapped ids": CLEAN.replace("4 5 6 \n", "5\n4\n6\n"),
    "one line": ON_ONE_LINE,
    "ids beside the header": CLEAN.replace("H100\n", "H100 "),
    "a link beside the ids": CLEAN.replace("4 5 6 \n", "4\n5 6 "),
    "two links a line": CLEAN.replace("0.000025ms 0\n", "0.000025ms 0 "),
    "other units": CLEAN.replace("400Gbps 0.0005ms 0", "50GB/s 500ns 0.0"),
    "space before units": CLEAN.replace("400Gbps 0.0005ms", "400 Gbps 0.5 us"),
    "ids as floats": CLEAN.replace("3 6 ", "3.0 6.0 "),
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_files_as_people_save_them(read, form):
    fabric = read(SAME_AS_CLEAN[form])
    assert contents(fabric) == contents(read(CLEAN))
    assert fabric.warnings == ()


@pytest.mark.parametrize("second_line", ["\n", ""])
def test_no_switches_is_a_mesh(read, second_line):
    fabric = read(f"3 4 0 0 3 A800\n{second_line}{MESH_LINKS}")
    assert fabric.cables.ends.tolist() == [[0, 1], [0, 2], [1, 2]]
    assert (fabric.gpus, fabric.servers, fabric.intra) == (3, 1, Intra.MESH)


def test_a_single_gpu_needs_no_links(read):
    assert read("1 1 0 0 0 H100").cables.ends.shape == (0, 2)


def test_the_first_ids_listed_are_the_nvswitches(read):
    assert read(CLEAN.replace("4 5 6 ", "6 4 5")).node_kind.tolist() == [0, 0, 0, 0, 1, 2, 1]


def test_five_switch_ids_are_not_a_link(read):
    assert read("6 1 0 5 1 H100\n1 2 3 4 5\n0 1 1Gbps 0 0").node_kind.tolist() == [0] + [2] * 5


def test_a_file_alone_has_no_nvlink_domain(read):
    assert read(CLEAN.replace("H100", "GB200")).nvlink_domain is None
    assert read(CLEAN.replace("H100", "GH200")).nic_kind is NicKind.SLINGSHOT


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("1 8 H100", "1 6 H100", 1, "6 declared and 8 found"),
        ("1 8 H100", "1 9 H100", 1, "9 declared and 8 found"),
        (" H100", "", 1, "5 fields"),
        ("7 2 2", "7 0 2", 1, "GPUs per server is '0'"),
        ("7 2 2", "7 two 2", 1, "'two'"),
        ("7 2 2", "3 2 2", 1, "leave 0 GPUs"),
        ("7 2 2", "2000000 2 2", 1, "1048576 GPUs"),
        ("7 2 2", "99999999999 2 2", 1, "2097152"),
        ("1 8 H100", "1 99999999 H100", 1, "8388608"),
        ("7 2 2 1 8 H100\n", "", 1, "no header"),
        ("4 5 6 \n", "", 1, "3 declared and 0 found"),
        ("4 5 6 ", "4 5", 2, "3 declared and 2 found"),
        ("4 5 6 ", "4 5 6 7", 2, "3 declared and 4 found"),
        ("4 5 6 ", "4 5 5", 2, "5 is listed twice"),
        ("4 5 6 ", "4 5 x", 2, "'x'"),
        ("4 5 6 ", "4 5 3", 2, "GPUs' ids, which are 0-3"),
        ("4 5 6 ", "4 5 7", 2, "valid ids are 0-6"),
        ("0 4 2880Gbps 0.000025ms", "0 4 2880 25", 3, "Write 2880Gbps"),
        ("1 6 400Gbps 0.0005ms 0", "second server", 6, "'second server' is not a link"),
        (LAST_LINK, "3 6 400Gpbs 0.0005ms 0", 10, "'400Gpbs' is not a link speed"),
        (LAST_LINK, "3 6 0Gbps 0.0005ms 0", 10, "zero bandwidth"),
        (LAST_LINK, "3 6 -4Gbps 0.0005ms 0", 10, "'-4Gbps'"),
        (LAST_LINK, "3 6 400Gbps 0.0005 0", 10, "as seconds"),
        (LAST_LINK, "3 6 400Gbps -1ms 0", 10, "'-1ms'"),
        (LAST_LINK, "3 6 400Gbps 1ms nan", 10, "'nan'"),
        (LAST_LINK, "3 6 400Gbps 1ms 2", 10, "from 0 to 1"),
        (LAST_LINK, "3 7 400Gbps 1ms 0", 10, "node 7 does not exist; valid ids are 0-6"),
        (LAST_LINK, "-1 6 400Gbps 1ms 0", 10, "node -1"),
        (LAST_LINK, f"{2**64 + 3} 6 400Gbps 1ms 0", 10, "does not exist"),
        (LAST_LINK, "3 3 400Gbps 1ms 0", 10, "node 3 to itself"),
        (LAST_LINK, "3 6 400Gbps 1ms", 10, "4 fields"),
        (LAST_LINK, f"{LAST_LINK} 3 6 0Gbps 1ms 0", 10, "zero bandwidth"),
        (LAST_LINK, f"{LAST_LINK} 3 6 1Gbps 1ms", 10, "9 fields"),
        (LAST_LINK, f"{LAST_LINK}\n{CLEAN}", 11, "a second header"),
        ("7 2 2 1 8 H100", "7,2,2,1,8,H100", 1, "parted by spaces"),
        (LAST_LINK, "3", 1, "line 10, '3'"),
    ],
)
def test_damage_is_named_with_its_line(read, path, old, new, line, words):
    with pytest.raises(InputError) as raised:
        read(CLEAN.replace(old, new))
    assert (raised.value.path, raised.value.line) == (path, line)
    assert words in str(raised.value)


@pytest.mark.parametrize("extra", ["O 6 400Gbps 1ms 0", "3 6", "3,6,400Gbps,1ms,0", "3 x y z 0"])
def test_a_damaged_link_past_the_count_is_not_noise(read, extra):
    with pytest.raises(InputError, match="line 11"):
        read(CLEAN + extra)


def test_a_short_link_does_not_borrow_from_the_next(read):
    with pytest.raises(InputError, match=r"line 9.*4 fields"):
        read(CLEAN.replace(" 0\n3 6", "\n0 3 6"))


def test_blocks_keep_links_and_line_numbers(read, monkeypatch):
    whole = contents(read(CLEAN))
    monkeypatch.setattr(simai, "_BLOCK_CHARACTERS", 40)
    for text in SAME_AS_CLEAN.values():
        assert contents(read(text)) == whole
    with pytest.raises(InputError, match="line 11: node 9"):
        read(CLEAN.replace("1 4", "\n1 4").replace("3 6", "3 9"))


def test_a_file_over_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate((MAX_TOPOLOGY_MIB << 20) + 1)
    with pytest.raises(InputError, match="over the limit of 512 MiB"):
        read_topology(tmp_path / "huge")


def test_reading_stops_far_past_the_declared_count(read):
    with pytest.raises(InputError, match="8 declared and at least"):
        read(CLEAN + f"{LAST_LINK}\n" * 150_000 + "3 6 never read 0")


def test_other_files_are_named(read):
    workload = (
        "HYBRID_TRANSFORMER model_parallel_NPU_group: 8\n1\na -1 1 NONE 0 1 NONE 0 1 NONE 0 1"
    )
    with pytest.raises(InputError, match="is a SimAI workload, not a topology"):
        read(workload)
    with pytest.raises(InputError, match="no header"):
        read("")


def test_error_rates_are_kept_with_a_warning(read):
    fabric = read(CLEAN.replace(LAST_LINK, LAST_LINK + ".001"))
    assert fabric.cables.error_rate.tolist() == [0] * 7 + [0.001]
    assert "3-6 (0.001)" in fabric.warnings[0]
    (warning,) = read(CLEAN.replace("ms 0", "ms 1e-9")).warnings
    assert "8 links" in warning
    assert "3 more" in warning


@pytest.mark.parametrize(
    ("text", "usual"),
    [
        (CLEAN.replace("2880", "3600"), "2880Gbps"),
        (CLEAN.replace("2880", "2400").replace("H100", "A100"), "1920Gbps"),
        ("3 1 2 0 2 H100\n1 2\n0 1 1800Gbps 0 0\n0 2 1800Gbps 0 0", "2880Gbps"),
    ],
)
def test_an_nvlink_line_rate_gets_a_warning(read, text, usual):
    (warning,) = read(text).warnings
    assert "line rate" in warning
    assert usual in warning


def test_an_unknown_gpu_type_takes_its_nvlink_from_the_file(read):
    fabric = read(f"3 3 0 0 3 MI300X(OAM\n{MESH_LINKS}")
    gpu = fabric.gpu_type
    assert (gpu.name, gpu.architecture, gpu.nvlink) == ("MI300X-OAM", Architecture.OTHER, 400)
    assert "'MI300X(OAM' is unknown" in fabric.warnings[0]
    assert read("1 1 0 0 0 4090").gpu_type.name == "4090"


@st.composite
def fabrics(draw):
    kinds = [0] * draw(st.integers(2, 9)) + draw(st.lists(st.sampled_from([1, 2]), max_size=7))
    ends = st.lists(st.integers(0, len(kinds) - 1), min_size=2, max_size=2, unique=True)
    link = st.tuples(ends, st.floats(1e-9, 1e9), st.floats(0, 1e12), st.floats(0, 1))
    links = draw(st.lists(link, max_size=8))
    per_server = draw(st.integers(1, 8))
    custom = catalogue()["H100"].replace(name="Mine", nvlink=draw(st.floats(1e-9, 1e9)))
    return Fabric(
        np.array(kinds, np.int8),
        Cables(
            np.array([link[0] for link in links], np.int32).reshape(-1, 2),
            *(np.array([link[column] for link in links], np.float64) for column in (1, 2, 3)),
        ),
        per_server,
        draw(st.sampled_from(list(catalogue().values())) | st.just(custom)),
        draw(st.sampled_from(NicKind)),
        draw(st.sampled_from(Intra)),
        draw(st.integers(0, per_server - 1)) or None,
        draw(st.integers(0, 3)) * per_server or None,
    )


@settings(QUICK, max_examples=150)
@given(fabrics())
def test_write_then_read_is_the_identity(path, fabric):
    copy = path.with_name("copy")
    write_topology(fabric, copy)
    assert contents(read_topology(copy)) == contents(fabric)


@settings(QUICK, max_examples=300)
@given(st.sampled_from([CLEAN, ON_ONE_LINE, f"3 4 0 0 3 X\n\n{MESH_LINKS}"]).flatmap(damaged))
def test_a_damaged_file_gives_one_error_or_a_fabric_that_reads_back(read, path, data):
    try:
        fabric = read(data)
        summary = summarize(fabric)
    except InputError as error:
        problem = error
    else:
        assert summary.links in (3, 8)
        write_topology(fabric, path.with_name("copy"))
        assert contents(read_topology(path.with_name("copy"))) == contents(fabric)
        return
    assert str(problem).startswith(str(path))
    assert "\n" not in str(problem)
    assert len(str(problem)) < 1000
