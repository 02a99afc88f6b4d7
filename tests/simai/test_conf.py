import pytest
from hypothesis import given
from hypothesis import strategies as st

import simflow
from simflow.engine.settings import Settings, congestion_of
from simflow.errors import InputError
from simflow.topology.formats.conf import MAX_PAYLOAD_BYTES, PAYLOAD_KEY, read_conf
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
STOCK_NOTES = [
    "Flows share links fairly here, with no queues, so these settings have no effect: CC_MODE, "
    "ENABLE_QCN, KMIN_MAP, BUFFER_SIZE and 5 more. They count under --engine packets.",
    "The conf's output files (FCT_OUTPUT_FILE, PFC_OUTPUT_FILE) are not written.",
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("conf") / "SimAI.conf"


@pytest.fixture(scope="module")
def read(path):
    def read_text(text):
        """The payload size, and the flow engine's notes."""
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        settings = Settings(conf=path, profile="simai")
        payload = settings.conf.values.get(PAYLOAD_KEY)
        return payload and int(payload), congestion_of(settings)[1]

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
def test_the_stock_file_means_the_same_in_any_form(read, path, form):
    assert read(SAME_AS_STOCK[form]) == (9000, STOCK_NOTES)
    congestion, notes = congestion_of(Settings(conf=path, engine="packets"))
    assert (congestion.kmin_map, congestion.rate_ai) == ({100: 400, 400: 800}, 0.05)
    assert (congestion.link_down, congestion.buffer_size, notes) == (None, 32, STOCK_NOTES[1:])


@pytest.mark.parametrize("text", ["", "# nothing\n", "LINK_DOWN 0 0 0\nENABLE_TRACE 1\n"])
def test_keys_that_change_nothing_get_no_warning(read, text):
    assert read(text) == (None, [])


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
    found_bytes, notes = read(STOCK.replace(old, new))
    assert found_bytes == payload_bytes
    assert words in notes[0]


def test_unknown_keys_are_named_without_a_flood(read):
    conf = read("".join(f"KNOB_{number} {number}\n" for number in range(500)))
    warning = "The conf's unknown keys (KNOB_0, KNOB_1, KNOB_2, KNOB_3 and 496 more) are ignored."
    assert conf == (None, [warning])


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
    ("line", "cause", "fix"),
    [
        ("RP_TIMER -1", "RP_TIMER is '-1'", "greater than"),
        ("RP_TIMER 55us", "RP_TIMER is '55us'", "number"),
        ("RP_TIMER nan", "RP_TIMER is 'nan'", "finite"),
        ("RP_TIMER", "RP_TIMER is ''", "number"),
        ("CC_MODE 10", "HPCC-PINT is not modelled", "3 (hpcc)"),
        ("RATE_AI fast", "RATE_AI: 'fast' is not a link speed", "400Gbps"),
        ("EWMA_GAIN 0,5", "EWMA_GAIN is '0,5'", "number"),
        ("HAS_WIN 2", "HAS_WIN is '2'", "boolean"),
        ("BUFFER_SIZE 0", "BUFFER_SIZE is '0'", "greater than 0"),
        ("ERROR_RATE_PER_LINK 1", "ERROR_RATE_PER_LINK is '1'", "less than 1"),
        ("PACKET_PAYLOAD_SIZE 2000000", "is '2000000'", "1048576"),
        ("PMAX_MAP 20", "PMAX_MAP is '20'", "equal to 1"),
        ("KMIN_MAP 2 400000000000 800", "count is '2', but 2 numbers", "pairs"),
        ("KMIN_MAP 5000", "KMAX_MAP only 3200", "Raise KMAX_MAP"),
        ("LINK_DOWN 5 1", "cannot read '5 1'", "two node ids"),
        ("LINK_DOWN 5 1 2", "no network link joins", "node ids"),
    ],
)
def test_packets_refuse_a_bad_value_at_its_line(path, line, cause, fix):
    path.write_text(f"ENABLE_QCN 1\n{line}\n")
    with pytest.raises(InputError) as raised:
        simflow.bench(
            "alltoall", simflow.build_fabric(16), ["1K"], Settings(conf=path, engine="packets")
        )
    assert (raised.value.path, raised.value.line) == (str(path), 2)
    assert cause in raised.value.cause
    assert fix in raised.value.fix


def test_packets_say_that_a_conf_is_empty(path):
    path.write_text("# nothing\n")
    assert "sets no key" in congestion_of(Settings(conf=path, engine="packets"))[1][0]


def test_a_bad_option_is_not_blamed_on_the_file(path):
    path.write_text("RP_TIMER 55\n")
    with pytest.raises(InputError, match="RP_TIMER is 'x'") as raised:
        congestion_of(Settings(conf=path, engine="packets", congestion={"RP_TIMER": "x"}))
    assert raised.value.path is None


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
    assert read(text) == (payload_bytes, STOCK_NOTES)


@QUICK
@given(damaged(STOCK))
def test_a_damaged_file_gives_an_input_error_or_a_few_warnings(read, path, data):
    try:
        payload_bytes, notes = read(data)
        notes += congestion_of(Settings(conf=path, engine="packets"))[1]
    except InputError:
        return
    assert payload_bytes is None or 1 <= payload_bytes <= MAX_PAYLOAD_BYTES
    assert len(notes) <= 10
