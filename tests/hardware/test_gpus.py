import pytest

from simflow.errors import InputError
from simflow.hardware.gpus import (
    Architecture,
    GpuType,
    catalogue,
    gpu_type_of_device,
    load_gpu_type,
)

TOML = 'format_version = 1\nlike = "H100"\nnic = "25GB/s"\nnic_kind = "roce"\ngpus_per_server = 4\n'


@pytest.fixture
def load(tmp_path):
    def load_text(text):
        (tmp_path / "my lab.toml").write_bytes(text.encode())
        return load_gpu_type(tmp_path / "my lab.toml")

    return load_text


def test_the_catalogue_has_the_documented_types():
    names = "A100 A100-40 A800 H100 H200 H800 H20 GH200 B200 GB200 GB300 910B"
    assert set(catalogue()) >= set(names.split())


@pytest.mark.parametrize("name", catalogue())
def test_catalogue_types_are_consistent(name):
    gpu = catalogue()[name]
    assert gpu.nvlink_line_rate is None or 0.75 <= gpu.nvlink / gpu.nvlink_line_rate <= 0.85
    assert (gpu.nvlink_domain or 0) % gpu.gpus_per_server == 0
    assert gpu.source
    assert set(gpu.inferred) <= set(GpuType.model_fields)


def test_lookup_by_name():
    gpu = load_gpu_type("h100")
    assert (gpu.name, gpu.nvlink, gpu.nvlink_line_rate, gpu.nic) == ("H100", 2880, 3600, 400)
    assert load_gpu_type("a100_40").name == "A100-40"
    with pytest.raises(InputError, match=r"unknown GPU type 'H1000'\. Did you mean H100"):
        load_gpu_type("H1000")


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("NVIDIA A100-SXM4-40GB", "A100-40"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA GH200 120GB", "GH200"),
        ("NVIDIA H20", "H20"),
        ("Tesla T4", None),
    ],
)
def test_lookup_by_device(device, name):
    assert gpu_type_of_device(device) == catalogue().get(name)


@pytest.mark.parametrize(
    "text",
    [
        TOML,
        TOML.upper(),
        "\ufeff" + TOML.replace("\n", "\r\n"),
        f"```toml\n{TOML}```\n",
        TOML.replace("= 1", '= "1"').replace("= 4", '= "4"'),
    ],
)
def test_a_file_changes_the_type_that_it_is_like(load, text):
    assert load(text) == catalogue()["H100"].replace(
        name="my-lab", nic=200, nic_kind="roce", gpus_per_server=4, source=""
    )


def test_a_file_on_its_own_needs_only_nvlink(load):
    gpu = load("nvlink = 800")
    assert (gpu.nvlink, gpu.architecture, gpu.gpus_per_server) == (800, Architecture.OTHER, 8)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("= 1", "= 3", 1, "upgrade simflow"),
        ("H100", "H10O", 2, "Did you mean H100"),
        ('like = "H100"', "", None, "nvlink is missing"),
        ('like = "H100"', 'like = "H100"\nname = "my GPU"', 3, "one word"),
        ("25GB/s", "fast", 3, "'fast' is not a link speed"),
        ("nic_kind", "nic_type", 4, "unknown key 'nic_type'"),
        ('"roce"', "roce", 4, "'nic_kind = roce' is not valid TOML"),
        ('"roce"', "\u201croce\u201d", 4, "straight quotes"),
        ("= 4\n", "=", 5, "not valid TOML"),
        ("= 4", "= 4\nGPUs-per-server = 8", 5, "set twice"),
        ('nic_kind = "roce"', 'NIC-kind = "eth"', 4, "nic_kind is 'eth'"),
        ("= 4", "= true", 5, "gpus_per_server is 'True'"),
        ("= 4", "= 4\nnvlink_domain = 2_000_000", 6, "nvlink_domain is '2000000'"),
        pytest.param("= 4", "= [0x" + "f" * 5000 + "]", 5, "too large", id="long hex"),
        pytest.param("= 4", "= " + "9" * 5000, None, "too large", id="long decimal"),
        pytest.param("= 4", "= " + "[" * 5000, None, "nested too deeply", id="deep list"),
        pytest.param("nic_kind", "a." * 400_000 + "b", 4, "limit of 32 parts", id="deep key"),
        pytest.param("= 4", "= 4" + " " * (1 << 20), None, "limit of 1 MiB", id="large file"),
        ("= 4", "= 0", 5, "gpus_per_server is '0'"),
    ],
)
def test_a_bad_file_is_named_with_its_line(load, old, new, line, words):
    with pytest.raises(InputError) as raised:
        load(TOML.replace(old, new))
    assert (raised.value.path.name, raised.value.line) == ("my lab.toml", line)
    assert words in str(raised.value)
