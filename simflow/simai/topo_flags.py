"""The flags of SimAI's gen_Topo_Template.py. It imports little, because `--help` reads it."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from simflow.errors import InputError

FlagValues = dict[str, str | bool | None]
"""By name, each flag's text as typed, or None; and whether each switch is set."""


class TopoFlag(NamedTuple):
    short: str
    metavar: str
    help: str


FLAGS = {
    "topology": TopoFlag(
        "-topo", "NAME", "Spectrum-X, AlibabaHPN or DCN+: a family and its defaults."
    ),
    "gpu": TopoFlag("-g", "N", "GPUs (32)."),
    "gpu_per_server": TopoFlag("-gps", "N", "GPUs in a server (8)."),
    "gpu_type": TopoFlag("-gt", "TYPE", "The GPU type (H100)."),
    "nv_switch_per_server": TopoFlag("-nsps", "N", "NVSwitches in a server (1)."),
    "nvlink_bw": TopoFlag("-nvbw", "SPEED", "From a GPU to each NVSwitch (2880Gbps)."),
    "nv_latency": TopoFlag("-nl", "TIME", "Of an NVLink (0.000025ms)."),
    "latency": TopoFlag("-l", "TIME", "Of a network link (0.0005ms)."),
    "bandwidth": TopoFlag("-bw", "SPEED", "From a GPU to each of its leaves (400Gbps)."),
    "nics_per_aswitch": TopoFlag("-npa", "N", "NICs under a leaf (64)."),
    "asw_switch_num": TopoFlag(
        "-asn", "N", "Leaves. Only checked: the other flags set their number."
    ),
    "psw_switch_num": TopoFlag("-psn", "N", "Spines (64)."),
    "ap_bandwidth": TopoFlag("-apbw", "SPEED", "From a leaf to a spine (400Gbps)."),
    "asw_per_psw": TopoFlag("-app", "N", "The most leaves that a spine takes (64)."),
    "error_rate": TopoFlag("-er", "RATE", "Of every link (0)."),
}
SWITCHES = {
    "ro": "Rail-optimised: a leaf takes the same GPU of each of its servers.",
    "dt": "Dual ToR: each GPU links to two leaves.",
    "dp": "Dual plane, with --ro --dt: each set of leaves has half the spines.",
}


def parse_flags(arguments: Sequence[str]) -> FlagValues:
    import argparse

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise InputError(message, "See simflow simai topo --help")

    parser = Parser(add_help=False)
    for name, flag in FLAGS.items():
        parser.add_argument(flag.short, f"--{name}")
    for name in SWITCHES:
        parser.add_argument(f"--{name}", action="store_true")
    return vars(parser.parse_args(arguments))
