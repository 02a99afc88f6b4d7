import dataclasses
import os
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simflow import read_topology, summarize
from simflow.errors import InputError
from simflow.hardware.gpus import catalogue
from simflow.names import Intra, NicKind
from simflow.topology.formats.sidecar import sidecar_path
from simflow.topology.formats.simai import write_topology
from tests.damage import QUICK, damaged

TEXT = "9 4 0 1 8 H100\n8 \n" + "".join(f"{gpu} 8 400Gbps 0.0005ms 0\n" for gpu in range(8))
CUSTOM = catalogue()["H100"].replace(name="Mine", nvlink=1234.5, source='"a"\\\n\x7f\u00a0é😀')


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "topo.txt"
    path.write_text(TEXT)
    return path


def rewrite(path, **changes):
    write_topology(dataclasses.replace(read_topology(path), **changes), path)


def files_beside(path):
    return {file.name: file.read_bytes() for file in path.parent.iterdir() if file.is_file()}


def test_the_name_keeps_the_topologys_extension():
    assert sidecar_path("a/topo.txt") == Path("a/topo.txt.simflow.toml")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("nic_kind", NicKind.EFA),
        ("intra", Intra.PCIE),
        ("shared_nics_per_server", 2),
        ("nvlink_domain", 72),
        ("gpu_type", CUSTOM),
        ("gpu_type", catalogue()["H100"].replace(pcie=100)),
    ],
)
def test_holds_what_the_topology_file_cannot(path, key, value):
    rewrite(path, **{key: value})
    fabric = read_topology(path)
    assert (getattr(fabric, key), fabric.warnings) == (value, ())
    written = tomllib.loads(sidecar_path(path).read_text(encoding="utf-8"))
    assert written["format_version"] == 3
    assert ("gpu_type" in written) == (key == "gpu_type")


def test_a_stale_one_is_removed(path):
    rewrite(path, nic_kind=NicKind.EFA)
    rewrite(path, nic_kind=NicKind.IB, gpu_type=catalogue()["H100"].replace(nic=400))
    assert files_beside(path) == {"topo.txt": TEXT.encode()}


def test_an_unknown_type_from_a_file_needs_none(path):
    path.write_text(TEXT.replace("H100", "L40S"))
    rewrite(path)
    assert not sidecar_path(path).exists()


def test_survives_edits_of_links(path):
    rewrite(path, shared_nics_per_server=1)
    path.write_text(TEXT.replace("1 8 H100", "1 9 H100") + "0 1 100Gbps 1us 0\n")
    fabric = read_topology(path)
    assert (len(fabric.cables), fabric.shared_nics_per_server) == (9, 1)


def test_is_found_through_a_symbolic_link(path):
    rewrite(path, nic_kind=NicKind.EFA)
    path.with_name("link").symlink_to(path)
    assert read_topology(path.with_name("link")).nic_kind is NicKind.EFA


def test_one_written_by_hand_may_have_one_key(path):
    sidecar_path(path).write_text('NIC-kind = "RoCE"')
    fabric = read_topology(path)
    assert (fabric.nic_kind, fabric.intra) == (NicKind.ROCE, Intra.SWITCH)


@pytest.mark.parametrize("count", ['"8"', "8.0"])
def test_counts_as_scripts_write_them(path, count):
    sidecar_path(path).write_text(f"gpus = {count}\nnvlink_domain = {count}")
    assert read_topology(path).nvlink_domain == 8


@pytest.mark.parametrize("text", ["", "# What the\nformat_version = 1\n"])
def test_an_emptied_one_is_an_error(path, text):
    sidecar_path(path).write_text(text)
    with pytest.raises(InputError, match="sets nothing"):
        read_topology(path)


def test_a_damaged_one_gives_one_error_or_a_usable_fabric(path):
    rewrite(path, gpu_type=CUSTOM, shared_nics_per_server=2, nvlink_domain=8)
    written = sidecar_path(path).read_text(encoding="utf-8")

    @settings(QUICK, max_examples=200)
    @given(st.sampled_from([written, "gpus=8\nnvlink_domain=8\nintra='pcie'\n"]).flatmap(damaged))
    def check(data):
        sidecar_path(path).write_bytes(data)
        try:
            assert summarize(read_topology(path)).gpus == 8
        except InputError as error:
            problem = error
        else:
            return
        assert problem.path == sidecar_path(path)
        assert "\n" not in str(problem)

    check()


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("gpus = 16", "gpus is 16, but topo.txt has 8"),
        ("gpus_per_server = 8", "is 8, but topo.txt has 4"),
        ("shared_nics_per_server = 4", "4, which is not below the 4 GPUs"),
        ("shared_nics_per_server = 0", "shared_nics_per_server is '0'"),
        ("nvlink_domain = 6", "6, which is not a multiple of the 4 GPUs"),
        ("nvlink_domain = true", "nvlink_domain is 'True'"),
        ('nic_kind = "wifi"', "'wifi'"),
        ("nic_knd = 1", "unknown key 'nic_knd'"),
        ("format_version = 4", "upgrade simflow"),
        ('[gpu_type]\nnvlink = 1\nname = "Mine"', "is Mine, but topo.txt has H100"),
    ],
)
def test_one_that_does_not_fit_is_an_error(path, setting, words):
    sidecar_path(path).write_text(f"# note\n{setting}\n")
    with pytest.raises(InputError) as raised:
        read_topology(path)
    assert (raised.value.path, raised.value.line) == (sidecar_path(path), 2 + setting.count("\n"))
    assert words in str(raised.value)


@pytest.mark.parametrize("nic_kind", [NicKind.IB, NicKind.EFA])
def test_the_topology_stays_if_the_sidecar_cannot_change(path, nic_kind):
    fabric = dataclasses.replace(read_topology(path), gpus_per_server=2, nic_kind=nic_kind)
    sidecar_path(path).mkdir()
    with pytest.raises(InputError, match=r"simflow\.toml"):
        write_topology(fabric, path)
    assert files_beside(path) == {"topo.txt": TEXT.encode()}


@pytest.mark.parametrize("old", [NicKind.IB, NicKind.ROCE])
@pytest.mark.parametrize("new", [NicKind.IB, NicKind.EFA])
def test_the_sidecar_stays_if_the_topology_cannot_change(path, monkeypatch, old, new):
    rewrite(path, nic_kind=old)
    before, replace = files_beside(path), Path.replace

    def refuse_topology(source, target):
        if target.name == path.name:
            raise PermissionError
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refuse_topology)
    with pytest.raises(InputError, match="cannot write"):
        rewrite(path, nic_kind=new)
    assert files_beside(path) == before


def test_a_pipe_cannot_have_one(path):
    os.mkfifo(path.with_name("pipe"))
    fabric = dataclasses.replace(read_topology(path), nvlink_domain=8)
    with pytest.raises(InputError, match="needs a sidecar"):
        write_topology(fabric, path.with_name("pipe"))
