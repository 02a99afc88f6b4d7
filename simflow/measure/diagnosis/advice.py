"""What each cause means, and the test that tells it from the others."""

from typing import NamedTuple


class Advice(NamedTuple):
    summary: str
    check: str


ADVICE = {
    "fewer_nics": Advice(
        "NCCL uses fewer NICs than expected.",
        "Count each host's NICs in the NET/IB lines of NCCL_DEBUG=INFO; see ibstat and "
        "NCCL_IB_HCA. One server that is short of NICs limits all.",
    ),
    "slow_links": Advice(
        "The NICs deliver less than their expected speed.",
        "Read the port rate (ibstat, ethtool) and PCIe width (lspci -vv), see that ACS is off, and "
        "run ib_write_bw --use_cuda on one pair of NICs.",
    ),
    "slow_server": Advice(
        "One server holds the others back.",
        "Run pairs of servers and compare all the logs at once: only that server's pairs are slow.",
    ),
    "no_gpudirect": Advice(
        "GPUDirect RDMA is off, so data pass through host memory.",
        "With NCCL_DEBUG=INFO, channels via NET should end in GDRDMA; see nvidia-peermem or "
        "DMA-BUF, and NCCL_NET_GDR_LEVEL.",
    ),
    "tcp_fallback": Advice(
        "NCCL uses TCP sockets instead of RDMA.",
        "With NCCL_DEBUG=INFO, 'Using network' should not say Socket; see NCCL_IB_DISABLE, the "
        "network plugin, and whether the job can open the RDMA devices.",
    ),
    "ecmp_collisions": Advice(
        "Flows collide on the links between switches.",
        "Run on servers under one leaf, or with NCCL_IB_QPS_PER_CONNECTION=4 or adaptive routing: "
        "only collisions get better.",
    ),
    "nvls_off": Advice(
        "The NVSwitch does not reduce (NVLS is off).",
        "With NCCL_DEBUG=INFO there should be more than 0 nvls channels; see NCCL_NVLS_ENABLE, "
        "Fabric Manager, and that NCCL is 2.17 or later.",
    ),
    "slow_nvlink": Advice(
        "NVLink delivers less than its expected speed, on one GPU or on all.",
        "Run each server alone, and look for inactive links in nvidia-smi nvlink -s.",
    ),
    "no_nvswitch": Advice(
        "The GPUs are wired to each other, with no NVSwitch.",
        "If nvidia-smi topo -m shows a third of a GPU's links to each peer, this is the design: "
        "give --intra mesh --gpus-per-server 4.",
    ),
    "no_multi_node_nvlink": Advice(
        "Traffic between servers takes the network instead of NVLink.",
        "See NCCL_MNNVL_ENABLE, the IMEX service, and that all hosts are in one rack "
        "(--nvlink-domain).",
    ),
    "pcie_path": Advice(
        "Traffic inside a server takes a slow path over PCIe or host memory.",
        "Run one server alone; see nvidia-smi topo -m, NCCL_P2P_DISABLE, and channels via SHM in "
        "NCCL_DEBUG=INFO. Give --intra pcie if there is no NVLink.",
    ),
    "unexplained": Advice(
        "No single fault that was simulated gives this curve.",
        "Run again with NCCL_DEBUG=INFO, on one server and then on pairs. Erratic times suggest "
        "other traffic, packet loss or poor CPU binding.",
    ),
}
