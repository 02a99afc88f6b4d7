import pytest

from simflow import summarize
from simflow.engine.settings import Settings
from simflow.measure.curve import curve_of
from simflow.measure.logs.measurement import InfoLine, MeasuredSize, Measurement
from simflow.measure.setup import setup_of
from simflow.names import Algorithm, Collective
from tests.measure.simulated_logs import nic_list


def measured(*info, device="NVIDIA H100 80GB HBM3", per_host=8, hosts="ab", **settings):
    return Measurement(
        "run.log",
        1,
        (MeasuredSize(1 << 30, 5000.0),),
        Collective.ALLREDUCE,
        per_host * len(hosts),
        host_of_rank=tuple(host for host in hosts for _ in range(per_host)),
        device_name=device,
        nccl_settings=settings,
        info_lines=tuple(InfoLine(*each) for each in zip(hosts, info, strict=False)),
    )


def set_up(measurement, **options):
    setup = setup_of(measurement, None, None, options)
    return setup, summarize(setup.fabric), " ".join(setup.assumptions)


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        (nic_list(8), "ib"),
        (nic_list(8, "RoCE"), "roce"),
        ("NET/OFI Selected Provider is efa", "efa"),
        ("NET/OFI Selected provider is cxi, fabric is cxi", "slingshot"),
        ("Using network GPUDirectTCPX_v7", "tcpx"),
        ("Using network FasTrak", "tcpx"),
    ],
)
def test_the_kind_of_nic_is_read_and_not_assumed(line, kind):
    _, fabric, assumed = set_up(measured(line))
    assert fabric.nic_kind == kind
    assert "--nic-kind" not in assumed
    assert "400Gbps a NIC (--nic)" in assumed


@pytest.mark.parametrize(
    ("listed", "settings", "nics"),
    [
        ((4, 4), {}, 4),
        ((4, 3), {}, 4),
        ((8, 4), {}, 8),
        ((7, 7), {}, 8),
        ((10, 10), {}, 8),
        ((2, 2), {"NCCL_IB_HCA": "mlx5_0,mlx5_1"}, 8),
    ],
)
def test_a_nic_count_is_hardware_unless_it_looks_like_a_fault(listed, settings, nics):
    _, fabric, assumed = set_up(measured(*map(nic_list, listed), **settings))
    assert fabric.nics == 2 * nics
    assert ("none is missing" in assumed) == (nics < 8)


def test_options_override_the_log():
    _, fabric, _ = set_up(measured(nic_list(4, "RoCE")), nics_per_server=8, nic_kind="ib")
    assert (fabric.nics, fabric.nic_kind) == (16, "ib")


def test_an_instance_type_gives_the_nics():
    _, fabric, _ = set_up(measured("NET/OFI Running on P4d platform", device="A100-SXM4-40GB"))
    assert (fabric.nics, list(fabric.nic_gbps)) == (8, [100])


@pytest.mark.parametrize(
    ("device", "intra"),
    [("NVIDIA H100 PCIe", "pcie"), ("NVIDIA L40S", "pcie"), ("NVIDIA A100-SXM4-80GB", "switch")],
)
def test_a_device_name_tells_pcie_cards(device, intra):
    assert set_up(measured(device=device, hosts="a"))[1].intra == intra


@pytest.mark.parametrize(("settings", "domain"), [({}, 8), ({"NCCL_MNNVL_ENABLE": "0"}, 4)])
def test_multi_node_nvlink_can_be_off(settings, domain):
    measurement = measured(device="NVIDIA GB200", per_host=4, **settings)
    setup = set_up(measurement)[0]
    curve = curve_of(measurement, setup, Settings())
    assert curve.library.paths.ranks_per_server == domain
    assert [*curve.cluster.notes, *curve.notes] == []


def test_garbled_settings_warn_and_the_others_apply():
    measurement = measured(NCCL_ALGO="Magic", NCCL_BUFFSIZE="4nodeb", NCCL_MAX_NCHANNELS="4")
    curve = curve_of(measurement, set_up(measurement)[0], Settings())
    assert (curve.cluster.tuning.max_channels, curve.cluster.tuning.algorithms) == (4, {})
    assert "NCCL_ALGO" in curve.notes[0]
    assert "NCCL_BUFFSIZE" in curve.notes[1]


def test_a_given_split_mask_makes_groups():
    measurement, settings = measured(), Settings(nccl={"NCCL_TESTS_SPLIT_MASK": "0x7"})
    curve = curve_of(measurement, set_up(measurement)[0], settings)
    assert curve.library.communicator.by_rank.tolist() == [[gpu, gpu + 8] for gpu in range(8)]


def test_only_runs_of_one_set_up_share_a_cluster():
    earlier = {}
    runs = [measured(), measured(hosts="cd"), measured(NCCL_ALGO="Tree"), measured(nic_list(4))]
    curves = [curve_of(each, set_up(each)[0], Settings(), earlier) for each in runs]
    assert [curve.cluster is curves[0].cluster for curve in curves] == [True, True, False, False]
    assert curves[2].algorithms() == {Algorithm.TREE}
