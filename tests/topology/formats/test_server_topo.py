import pytest
from hypothesis import given

import simflow
from simflow.topology.formats.server_topo import read_server_topo
from tests.damage import QUICK, damaged, result_or_clear_error
from tests.sites import read_dump, small_site

MATRIX = """\
\tGPU0\tGPU1\tNIC0\tNIC1\tNIC2\tCPU Affinity\tNUMA Affinity
GPU0\t X \tNV18\tSYS\tPIX\tNODE\t0-47\t0
GPU1\tNV18\t X \tPXB\tSYS\tSYS\t48-95\t1
NIC0\tSYS\tPXB\t X \tSYS\tSYS

NIC Legend:
  NIC0: mlx5_0
  NIC1: mlx5_1
  NIC2: mlx5_2
"""
XML = """\
<system version="1"><cpu numaid="0">
  <pci busid="ffff:ff:01.0" class="0x060400">
    <pci busid="0001:00:00.0" class="0x030200"/><pci busid="0102:00:00.0" class="0x020700"/>
  </pci>
  <pci busid="ffff:ff:02.0" class="0x060400">
    <pci busid="0002:00:00.0" class="0x030200"/><pci busid="0101:00:00.0" class="0x020700"/>
  </pci>
</cpu></system>
"""


@pytest.mark.parametrize("text", [MATRIX, MATRIX.replace("\t", "   "), XML])
def test_a_nic_serves_the_gpu_that_is_beside_it(tmp_path, text):
    (path := tmp_path / "server").write_text(text)
    fabric = read_dump(tmp_path, small_site().cables(), server_topo=path)
    graph = simflow.to_networkx(fabric)
    leaves = [{graph.nodes[peer].get("name") for peer in graph[gpu]} for gpu in (0, 1)]
    assert "leaf01-1" in leaves[0]
    assert "leaf01-0" in leaves[1]


@QUICK
@given(damaged(MATRIX) | damaged(XML))
def test_a_damaged_file_gives_nics_or_a_clear_error(tmp_path_factory, data):
    topo = result_or_clear_error(read_server_topo, tmp_path_factory.getbasetemp() / "server", data)
    assert topo is None or set(topo.nics) <= set(topo.all_nics)
