"""Properties of the GPU and profile files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simflow.errors import InputError
from simflow.hardware.gpus import Architecture, GpuType, load_gpu_type
from simflow.hardware.profiles import DEFAULT_PROFILE, load_profile, profile_text, value_range
from simflow.names import Intra, NicKind
from tests.damage import QUICK, damaged, result_or_clear_error

GPU = 'format_version = 1\nlike = "H100"\nnic = "25GB/s"\nnics_per_server = 4\ninferred = ["nic"]\n'
PROFILE = "format_version = 1\n[gpu.hopper]\nlaunch_us = 5.5\n[network.ib]\nefficiency = 0.9\n"
BUILT_IN = load_profile(DEFAULT_PROFILE).values()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("toml") / "file.toml"


speeds, counts = st.floats(1e-3, 1e9), st.integers(1, 1024)
gpu_types = st.builds(
    GpuType,
    name=st.text("Hx10-_.+", max_size=8).map("G{}".format),
    architecture=st.sampled_from(Architecture),
    nvlink=speeds,
    nvlink_line_rate=st.none() | speeds,
    pcie=speeds,
    intra=st.sampled_from(Intra),
    gpus_per_server=counts,
    nvlink_domain=st.none() | counts,
    nics_per_server=counts,
    nic=speeds,
    nic_kind=st.sampled_from(NicKind),
    source=st.text('a #"\\\n\u00e9', max_size=8),
    inferred=st.sampled_from([(), ("nic", "pcie")]),
)


@QUICK
@given(gpu_types)
def test_a_written_gpu_type_reads_back(path, gpu):
    values = gpu.model_dump(mode="json", exclude_none=True)
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
    assert load_gpu_type(path) == gpu


constants = st.sampled_from(list(BUILT_IN)).flatmap(
    lambda key: st.tuples(st.just(key), st.floats(*value_range(key)))
)


@QUICK
@given(st.lists(constants, min_size=1, max_size=4).map(dict), st.text('a #"[=\n\r\0', max_size=8))
def test_a_written_profile_reads_back(path, changes, remark):
    path.write_text(profile_text(remark, changes, dict.fromkeys(changes, remark)), "utf-8")
    assert load_profile(path).values() == BUILT_IN | changes


@QUICK
@given(damaged(GPU))
def test_a_damaged_gpu_file_gives_a_clear_error_or_a_usable_type(path, data):
    gpu = result_or_clear_error(load_gpu_type, path, data)
    assert gpu is None or (gpu.nvlink > 0 and gpu.nic > 0 and gpu.nics_per_server > 0)


@QUICK
@given(damaged(PROFILE))
def test_a_damaged_profile_gives_a_clear_error_or_constants_in_range(path, data):
    if profile := result_or_clear_error(load_profile, path, data):
        assert profile.values().keys() == BUILT_IN.keys()
        for key, value in profile.values().items():
            assert value_range(key)[0] <= value <= value_range(key)[1]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("hopper", "hoper", "line 2: unknown key 'gpu.hoper'. .* 'hopper'"),
        ("[network.ib]", "[nic]", "line 4: unknown key 'nic'"),
        ("0.9", "90", "line 5: network.ib.efficiency is '90'"),
        ("5.5", "5,5", "line 3: 'launch_us = 5,5' is not valid TOML"),
    ],
)
def test_a_bad_profile_is_named_with_its_line(path, old, new, words):
    path.write_text(PROFILE.replace(old, new))
    with pytest.raises(InputError, match=words):
        load_profile(path)
