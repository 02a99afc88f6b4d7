import pytest
from hypothesis import given
from hypothesis import strategies as st

from simflow.errors import InputError
from simflow.simai.simulator import MAX_PAYLOAD_BYTES, Conf, read_conf
from tests.conftest import ROOT
from tests.damage import QUICK, damaged

STOCK = """\
ENABLE_QCN 1
USE_DYNAMIC_PFC_THRESHOLD 1

PACKET_PAYLOAD_SIZE 9000

FLOW_FILE /tmp/flow.txt
FCT_OUTPUT_FILE /tmp/fct.txt
PFC_OUTPUT_FILE /tmp/pfc.txt
CC_MODE 1
RATE_AI 50Mb/s
EWMA_GAIN 0.00390625
ERROR_RATE_PER_LINK 0.0000
L2_ACK_INTERVAL 1
HAS_WIN 1
LINK_DOWN 0 0 0
KMIN_MAP 2 100000000000 400 400000000000 800
BUFFER_SIZE 32
"""
STOCK_WARNING = (
    "A flow model cannot honour the conf's keys for "
    "congestion control (CC_MODE, ENABLE_QCN, KMIN_MAP and 2 more); "
    "buffers and PFC (BUFFER_SIZE, USE_DYNAMIC_PFC_THRESHOLD); "
    "windows and ACKs (HAS_WIN, L2_ACK_INTERVAL). "
    "The conf's output files (FCT_OUTPUT_FILE, PFC_OUTPUT_FILE) are not written."
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("conf") / "SimAI.conf"


@pytest.fixture(scope="module")
def read(path):
    def read_text(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_conf(path)

    return read_text


SAME_AS_STOCK = {
    "stock": STOCK,
    "crlf and bom": STOCK.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": STOCK.encode("utf-16"),
    "lower case": STOCK.lower(),
    "tabs": STOCK.replace(" ", "\t"),
    "one line": STOCK.replace("\n", " "),
    "a word a line": STOCK.replace(" ", "\n"),
    "equals signs": STOCK.replace("SIZE ", "SIZE = "),
    "comments": "# PACKET_PAYLOAD_SIZE 1000\n" + STOCK.replace("\n", " # note\n"),
    "title and fence": f"DCQCN on the test cluster\n```\n{STOCK}```\n",
    "numbered headings": STOCK.replace("\nFLOW_FILE", "2. Files\nFLOW_FILE"),
    "float": STOCK.replace("9000", "9000.0"),
}


@pytest.mark.parametrize("form", SAME_AS_STOCK)
def test_the_stock_file_gives_its_payload_and_one_warning(read, form):
    assert read(SAME_AS_STOCK[form]) == Conf(9000, (STOCK_WARNING,))


@pytest.mark.parametrize("text", ["", "# nothing\n", "LINK_DOWN 0 0 0\nENABLE_TRACE 1\n"])
def test_keys_that_change_nothing_get_no_warning(read, text):
    assert read(text) == Conf(None, ())


@pytest.mark.parametrize(
    ("old", "new", "payload_bytes", "words"),
    [
        ("DOWN 0 0 0", "DOWN 500 3 18", 9000, "LINK_DOWN '500 3 18' is ignored"),
        ("LINK 0.0000", "LINK 1e-4", 9000, "ERROR_RATE_PER_LINK '1e-4' is ignored"),
        ("CC_MODE 1", "CC_MODE 1\nPACKET_PAYLOAD_SIZE 1000", 1000, "The last, 1000, is used"),
        ("PAYLOAD_SIZE", "PAYLAOD_SIZE", None, "Line 4 of the conf"),
        ("PACKET_PAYLOAD_SIZE ", "PACKET_PAYLOAD_SIZE,", None, "does not set the payload size"),
    ],
)
def test_what_a_user_changed_gets_its_own_warning(read, old, new, payload_bytes, words):
    conf = read(STOCK.replace(old, new))
    assert (conf.payload_bytes, len(conf.warnings)) == (payload_bytes, 2)
    assert words in conf.warnings[1]


def test_unknown_keys_are_named_without_a_flood(read):
    conf = read("".join(f"KNOB_{number} {number}\n" for number in range(500)))
    warning = "The conf's unknown keys (KNOB_0, KNOB_1, KNOB_2 and 497 more) are ignored."
    assert conf == Conf(None, (warning,))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("", "has no value"),
        ("0", "must be from 1 to"),
        ("9K", "no unit"),
        ("9,000", "not a whole number"),
        ("9.000", "Write 9 or 9000"),
        ("9 000", "one number"),
    ],
)
def test_a_bad_payload_is_named_with_its_line(read, path, value, words):
    with pytest.raises(InputError, match=words) as raised:
        read(STOCK.replace("9000", value))
    assert (raised.value.path, raised.value.line) == (path, 4)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("workloads/moe_overlap_32g.txt", "is a SimAI workload"),
        ("topologies/Rail_Opti_SingleToR_32g_8gps_400Gbps_H100", "is a SimAI topology"),
        ("workloads/incast_flows.csv", "is not a SimAI.conf"),
        ("simflow/hardware/data/nccl.toml", "is not a SimAI.conf"),
        ("no_such.conf", "cannot read it"),
    ],
)
def test_another_kind_of_file_is_an_error(name, words):
    with pytest.raises(InputError, match=words):
        read_conf(ROOT / name)


@QUICK
@given(st.integers(1, MAX_PAYLOAD_BYTES), st.permutations(STOCK.splitlines()))
def test_a_written_payload_reads_back_in_any_order(read, payload_bytes, lines):
    text = "\n".join(lines).replace("9000", str(payload_bytes))
    assert read(text) == Conf(payload_bytes, (STOCK_WARNING,))


@QUICK
@given(damaged(STOCK))
def test_a_damaged_file_gives_an_input_error_or_a_few_warnings(read, data):
    try:
        conf = read(data)
    except InputError:
        return
    assert conf.payload_bytes is None or 1 <= conf.payload_bytes <= MAX_PAYLOAD_BYTES
    assert len(conf.warnings) <= 4
