import csv
from hashlib import sha256
from pathlib import Path

import pytest

import simflow
from simflow.simai.topo import fabric_for
from simflow.simai.topo_flags import FLAGS
from simflow.topology.formats.sidecar import sidecar_path
from tests.topology.formats.test_simai import contents

TABLE = Path(__file__).with_name("topo_hashes.csv").read_text().splitlines()
SIMAI_FILES = {row["arguments"]: row for row in csv.DictReader(TABLE[1:])}


def written():
    return {path.name: sha256(path.read_bytes()).hexdigest() for path in Path().iterdir()}


def simais(arguments):
    return {SIMAI_FILES[arguments]["file_name"]: SIMAI_FILES[arguments]["sha256"]}


@pytest.mark.parametrize("arguments", SIMAI_FILES)
def test_writes_simais_file_and_nothing_else(cli, arguments):
    assert cli(f"simai topo {arguments}").code == 0
    assert written() == simais(arguments)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("--gpus 256 --template spectrum_x", "-topo Spectrum-X -g 256"),
        ("--template Spectrum-X", "-topo Spectrum-X"),
        (
            "--gpus 128 --template Spectrum-X --gpu-type A100 --nic 100 --nvlink 2400",
            "-topo Spectrum-X -g 128 -gt A100 -bw 100Gbps -nvbw 2400Gbps",
        ),
        ("--gpus 16 --template AlibabaHPN", "-topo AlibabaHPN -g 16"),
        ("--template AlibabaHPN --dual-plane", "-topo AlibabaHPN --dp"),
        ("--template DCN+", "-topo DCN+"),
        ("--template DCN+ --dual-tor", "-topo DCN+ --dt"),
        (
            "--gpus 2048 --nvlink 1440",
            "--ro -gps 8 -g 2048 -gt H100 -bw 400Gbps -nvbw 1440Gbps -asn 32 -psn 64",
        ),
    ],
)
def test_simflow_topo_writes_the_same_file(cli, options, arguments):
    assert cli(f"topo {options}").code == 0
    assert written() == simais(arguments)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("", "--ro"),
        ("--dual-tor", "--ro --dt -bw 200Gbps -apbw 200Gbps"),
        ("--dual-plane", "--ro --dt --dp -bw 200Gbps -apbw 200Gbps -psn 128"),
        ("--family non-rail", ""),
        ("--family non-rail --dual-tor", "--dt -bw 200Gbps -apbw 200Gbps"),
    ],
)
def test_each_family_is_the_same_from_simflow_topo(cli, options, arguments):
    ours = Path(cli(f"topo --gpus 1024 {options} --json").json["path"])
    text = ours.read_text()
    ours.unlink()
    assert cli(f"simai topo -g 1024 {arguments}").code == 0
    assert ours.read_text() == text


def test_build_fabric_gives_a_templates_fabric():
    built = simflow.build_fabric(16, template="AlibabaHPN", dual_plane=True)
    assert contents(built) == contents(fabric_for(["-topo", "AlibabaHPN", "--dp", "-g", "16"]))


def test_a_value_may_follow_an_equals_sign(cli):
    assert cli("simai topo --ro -g=16 -psn=4 -l=0.0005ms").code == 0
    assert written() == simais("--ro -g 16 -psn 4")


def test_long_flags(cli):
    outcome = cli(
        "simai topo --ro --gpu 24 --gpu_per_server=4 --nv_switch_per_server 2 --gpu_type A100 "
        "--nics_per_aswitch 4 --psw_switch_num 2 --bandwidth 100Gbps --nvlink_bw 2400Gbps "
        "--latency 0.001ms --nv_latency 0.00005ms --error_rate 0.0 --ap_bandwidth 400Gbps "
        "--asw_switch_num 8 --asw_per_psw 8"
    )
    (short,) = (arguments for arguments in SIMAI_FILES if "-nsps 2" in arguments)
    assert (outcome.code, written()) == (0, simais(short))


def test_help_lists_every_flag(cli):
    text = cli("simai topo --help").out
    assert all(f"{flag.short}, --{name} " in text for name, flag in FLAGS.items())


def test_values_are_spelt_as_typed_even_where_they_are_equal(cli):
    flags = "-g 1 -gps 1 -psn 1 -gt h100 -bw 0.4Tbps -apbw 50GB/s -l 500ns -er 0e0"
    path = cli(f"simai topo {flags} --json").json["path"]
    assert path == "No_Rail_Opti_1g_1gps_SingleToR_0.4Tbps_h100"
    assert Path(path).read_text() == (
        "4 1 1 2 3 h100\n1 2 3 \n"
        "0 1 2880Gbps 0.000025ms 0e0\n0 2 0.4Tbps 500ns 0e0\n2 3 50GB/s 500ns 0e0\n"
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "--topology DCN+ --dt -g 64",
        "--ro --dt --dp -nsps 3 -gt MI300X -er 0.01",
        "-gt A100 -nvbw 2400Gbps",
        "-gt GB200 -gps 4",
        "-nsps 0",
        "--ro -psn 0",
    ],
)
def test_the_fabric_and_its_summary_are_those_of_the_file(cli, arguments):
    summary = cli(f"simai topo {arguments} --json").json
    assert list(written()) == [summary["path"]]
    assert summary == cli(f"topo --topo {summary['path']} --json").json
    fabric, read = fabric_for(arguments.split()), simflow.read_topology(summary["path"])
    assert (contents(fabric), fabric.warnings) == (contents(read), read.warnings)


def test_the_sidecar_of_an_overwritten_file_is_removed(cli):
    path = cli("topo --gpus 32 --nic-kind efa --json").json["path"]
    assert sidecar_path(path).exists()
    cli("simai topo --ro")
    assert written() == simais("--ro")


@pytest.mark.parametrize(
    ("arguments", "idle", "warning"),
    [
        ("--ro", "-asn 4", "-asn has no effect: the other flags give 8 leaves"),
        ("-topo Spectrum-X -g 256", "--dt", "--dt has no effect"),
        ("-topo DCN+ -g 256", "--ro", "--ro has no effect"),
        ("-topo DCN+ --dt -g 128", "--dp", "--dp has no effect"),
    ],
)
def test_a_flag_that_has_no_effect_gets_a_warning(cli, arguments, idle, warning):
    (found,) = cli(f"simai topo {arguments} {idle} --json").json["warnings"]
    assert warning in found
    assert written() == simais(arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-topo Spectrum", "unknown template 'Spectrum'. Did you mean Spectrum-X?"),
        ("--dp", "Add --ro --dt"),
        ("--ro --dp", "Add --ro --dt"),
        ("--ro --dt --dp -psn 3", "Give an even number"),
        ("-g 12", "does not fill servers of 8 GPUs. Use -g 16"),
        ("-g 4", "a -gps that divides 4"),
        ("-g 0", "-g is '0'"),
        ("-g many", "-g is 'many'"),
        ("-gps 0", "-gps is '0'"),
        ("-npa 0", "-npa is '0'"),
        ("-psn -1", "-psn is '-1'"),
        ("--ro -g 4104", "Raise -app to 72"),
        ("-topo DCN+ -g 520", "Raise -app to 9"),
        ("-topo DCN+ --dt -g 520", "Raise -app to 10"),
        ("-g 128 -psn 0", "with no spines"),
        ("--ro -psn 0 -nsps 0", "with no spines"),
        ("-bw 400", "-bw: the rate '400' has no unit"),
        ("-bw 50GB/s", "Write 400Gbps"),
        ("-apbw 0Gbps", "-apbw: '0Gbps' is zero bandwidth"),
        ("-nvbw 400Gpbs", "-nvbw: '400Gpbs' is not a link speed"),
        ("-l 5", "-l: the delay '5' has no unit"),
        ("-er 2", "-er: the error rate is '2'"),
        ("-gt ../H100", "-gt: '../H100' cannot be a GPU type's name"),
        ("-g 1048576 -nsps 1000 -app 99999", "links, over the limit"),
        ("--ro -psn 2000000", "links, over the limit"),
        ("-g 1048576 -gps 1 -app 99999", "nodes, over the limit"),
    ],
)
def test_impossible_flags_get_one_error_and_no_file(cli, arguments, words):
    outcome = cli(f"simai topo {arguments}")
    (message,) = outcome.err.splitlines()
    assert words in message
    assert (outcome.code, outcome.out, written()) == (2, "", {})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["--rail"], "--rail"), (["-g"], "expected one"), (["-bw", "400 Gbps"], "has a space")],
)
def test_a_bad_argument_list_is_an_input_error(arguments, words):
    with pytest.raises(simflow.InputError, match=words):
        fabric_for(arguments)
