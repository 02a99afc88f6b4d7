"""What each cause means, how common it is, and the check that tells it from the others."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from simflow.names import Collective
from simflow.results.measured import Check


class Advice(NamedTuple):
    summary: str
    reports: int
    """Among about 50 public threads, model-labelled. They are no random sample: a weak prior."""
    command: str
    look_for: str

    @property
    def check(self) -> str:
        return f"Run `{self.command}`. {self.look_for}"


# Commands, cheapest first: what one host shows at once, then short runs, then runs on many hosts.
_PORTS = "ibstat"
_NVLINK = "nvidia-smi nvlink -s"
_TOPOLOGY = "nvidia-smi topo -m"
_ACS = "sudo lspci -vvv | grep ACSCtl; cat /proc/cmdline"
_COUNTERS = "ethtool -S IFACE | grep -E 'discard|pause'; ip link show IFACE"
_DEBUG = "NCCL_DEBUG=INFO {test}"
_BINDING = "mpirun --bind-to none ... {test}"
_ALGORITHMS = "NCCL_ALGO=Ring {test}"
_TOPOLOGY_FILE = "NCCL_TOPO_DUMP_FILE=topo.xml {test}"
_QUEUE_PAIRS = "NCCL_IB_QPS_PER_CONNECTION=4 {test}"
_PAIRS = "simflow compare FOLDER"
_BY_COST = (
    *(_PORTS, _NVLINK, _TOPOLOGY, _ACS, _COUNTERS),
    *(_DEBUG, _BINDING, _ALGORITHMS, _QUEUE_PAIRS, _TOPOLOGY_FILE, _PAIRS),
)
_ON_AMD = {
    _NVLINK: "amd-smi xgmi",
    _TOPOLOGY: "rocm-smi --showtopo",
    "NVLink": "xGMI",
    "nvidia-peermem": "the peer-memory driver",
}
_WITH_ONE_ALGORITHM = {
    _ALGORITHMS: "LD_LIBRARY_PATH=OTHER_NCCL/lib {test}",
    "Try Tree and another release of NCCL too.": "That runs another release of NCCL.",
}

ADVICE = {
    "fewer_nics": Advice(
        "NCCL uses fewer NICs than expected.",
        7,
        _DEBUG,
        "Each host's NET/IB line should list all its NICs; see NCCL_IB_HCA. One server that is "
        "short of NICs limits all.",
    ),
    "slow_links": Advice(
        "The NICs' ports run below their expected speed.",
        1,
        _PORTS,
        "Every port should be active at its full rate, and its PCIe link at full width (lspci "
        "-vv).",
    ),
    "slow_server": Advice(
        "One server holds the others back.",
        2,
        _PAIRS,
        "First fill FOLDER with runs on pairs of servers. Only that server's pairs are slow.",
    ),
    "no_gpudirect": Advice(
        "GPUDirect RDMA is off, so data pass through host memory.",
        7,
        _DEBUG,
        "Channels via NET should end in GDRDMA on every host; see nvidia-peermem or DMA-BUF, and "
        "NCCL_NET_GDR_LEVEL.",
    ),
    "pcie_acs": Advice(
        "ACS or the IOMMU sends PCIe traffic through the CPU.",
        7,
        _ACS,
        "On a bare host, no bridge should show SrcValid+, and the kernel should have iommu=pt. A "
        "VM needs ACS, with ATS and relaxed ordering on.",
    ),
    "vm_topology": Advice(
        "A VM or a topology file misstates which NIC is near which GPU.",
        8,
        _TOPOLOGY_FILE,
        "Each GPU should share a PCIe switch with its NIC, as on the bare host. If not, give a "
        "true NCCL_TOPO_FILE, or drop a wrong one.",
    ),
    "algorithm_choice": Advice(
        "NCCL's algorithm is a poor one here, or this release runs it badly.",
        8,
        _ALGORITHMS,
        "Try Tree and another release of NCCL too. Faulty hardware is slow in any.",
    ),
    "cpu_binding": Advice(
        "NCCL's threads are bound to too few CPU cores, or to distant ones.",
        4,
        _BINDING,
        "Under Slurm, use srun --cpu-bind=none. Only a fault of binding gets better.",
    ),
    "flow_control": Advice(
        "RoCE loses or pauses packets: flow control or the MTU is wrong.",
        3,
        _COUNTERS,
        "The counters should not grow during a run, and PFC and the MTU should be the same on "
        "every host and switch.",
    ),
    "tcp_fallback": Advice(
        "NCCL sends over TCP sockets.",
        6,
        _DEBUG,
        "No channel should go via NET/Socket. Between servers, the job needs /dev/infiniband and "
        "libibverbs or its network plugin; inside one, see NCCL_P2P_DISABLE.",
    ),
    "ecmp_collisions": Advice(
        "Flows collide on the links between switches.",
        0,
        _QUEUE_PAIRS,
        "Only collisions get better with that, with adaptive routing, or under one leaf. On "
        "InfiniBand's static routes, more queue pairs add no paths, so try the other two.",
    ),
    "nvls_off": Advice(
        "The NVSwitch does not reduce (NVLS is off).",
        3,
        _DEBUG,
        "There should be more than 0 nvls channels; see NCCL_NVLS_ENABLE, Fabric Manager, and "
        "that NCCL is 2.17 or later.",
    ),
    "slow_nvlink": Advice(
        "NVLink delivers less than its expected speed, on one GPU or on all.",
        0,
        _NVLINK,
        "No link should be inactive or slower than the others.",
    ),
    "no_nvswitch": Advice(
        "The GPUs are wired to each other, with no NVSwitch.",
        1,
        _TOPOLOGY,
        "If a third of a GPU's links go to each peer, this is the design: give --intra mesh "
        "--gpus-per-server 4.",
    ),
    "no_multi_node_nvlink": Advice(
        "Traffic between servers takes the network instead of NVLink.",
        0,
        _DEBUG,
        "Each rank should print MNNVL 1; see NCCL_MNNVL_ENABLE, the IMEX service, and that all "
        "hosts are in one rack (--nvlink-domain).",
    ),
    "pcie_path": Advice(
        "Traffic inside a server takes a slow path over PCIe or host memory.",
        0,
        _TOPOLOGY,
        "GPUs should be joined by NVLink, and NCCL_P2P_DISABLE be unset. Give --intra pcie if "
        "there is none.",
    ),
    "unexplained": Advice(
        "No fault that was simulated gives this curve.",
        0,
        _DEBUG,
        "Run it on one server and then on pairs, and compare all the logs at once. Erratic times "
        "suggest other traffic or packet loss.",
    ),
}

# What settles each option that a log left open.
_SETTLED_BY = {
    "nics_per_server nic": (
        _PORTS,
        "Count the active ports of the GPUs' NICs, and read their rate.",
    ),
    "nic_kind": ("fi_info -l", "An efa or cxi provider means EFA or Slingshot."),
    "gpu_type": ("nvidia-smi -L", "It names the GPUs."),
    "intra bridge pcie nvlink": (
        _TOPOLOGY,
        "NV and a number is that many links; the rest is PCIe.",
    ),
    "gpus_per_server nvlink_domain algo collective nccl_version": (
        _DEBUG,
        "Keep the whole output: it shows the hosts, the NVLink domains, the release and any forced "
        "setting.",
    ),
}


def advice_for(cause: str, test: str, on_amd: bool) -> Advice:
    """`test` is the command that ran."""
    summary, reports, command, look_for = ADVICE[cause]
    summary, command, look_for = (
        _worded(each, test, on_amd) for each in (summary, command, look_for)
    )
    return Advice(summary, reports, command, look_for)


def checks_for(
    causes: Sequence[str],
    shown: Collection[str],
    open_options: Collection[str],
    test: str,
    on_amd: bool,
) -> Iterator[Check]:
    """First what settles the hardware, then what confirms a cause that the log shows, and then
    the other causes' checks. Each command comes once."""
    for names, (command, look_for) in _SETTLED_BY.items():
        if set(names.split()) & set(open_options):
            yield Check(command=_worded(command, test, on_amd), look_for=look_for, causes=[])
    by_command = defaultdict(list)
    for cause in causes:
        by_command[ADVICE[cause].command].append(cause)
    first = {ADVICE[cause].command for cause in causes if cause in shown}
    for command in sorted(by_command, key=lambda each: (each not in first, _BY_COST.index(each))):
        look_for = " ".join(ADVICE[cause].look_for for cause in by_command[command])
        yield Check(
            command=_worded(command, test, on_amd),
            look_for=_worded(look_for, test, on_amd),
            causes=by_command[command],
        )


def _worded(text: str, test: str, on_amd: bool) -> str:
    has_tree = test.startswith(Collective.ALLREDUCE.program)
    for usual, own in (
        (_ON_AMD if on_amd else {}) | ({} if has_tree else _WITH_ONE_ALGORITHM)
    ).items():
        text = text.replace(usual, own)
    return text.format(test=test)
