"""What a user's own options leave of the imported ones."""

import pytest

from simflow.training.launch import reading
from simflow.training.launch.request import Request
from simflow.training.options import Precision

SPLIT = {"layers": 10, "pp": 2, "vpp": 2, "chunk_layers": (2, 3, 3, 2)}
MODULES = {"recompute_modules": ("mlp",)}


@pytest.mark.parametrize(
    ("imported", "given", "option", "expected"),
    [
        ({"precision": Precision.MXFP8}, {"precision": "fp8"}, "precision", "mxfp8"),
        ({"precision": Precision.MXFP8}, {"precision": "bf16"}, "precision", "bf16"),
        ({"precision": Precision.NVFP4}, {"precision": "fp8"}, "precision", "fp8"),
        (SPLIT, {"pp": 2, "vpp": 2, "layers": 10}, "chunk_layers", (2, 3, 3, 2)),
        (SPLIT, {"pp": 4, "vpp": 1}, "chunk_layers", (2, 3, 3, 2)),
        (SPLIT, {"pp": 4}, "chunk_layers", None),
        (SPLIT, {"vpp": 1}, "chunk_layers", None),
        (SPLIT, {"layers": 12}, "chunk_layers", None),
        (MODULES, {"recompute": "selective"}, "recompute_modules", ("mlp",)),
        (MODULES, {"recompute": "full"}, "recompute_modules", None),
        ({"recompute_interval": 2}, {"recompute": "full"}, "recompute_interval", None),
        ({"dp_replicate": 4}, {"dp_shard": 16}, "dp_replicate", None),
        ({"dp_shard": 4}, {"dp_replicate": 2}, "dp_shard", None),
    ],
)
def test_an_imported_option_stays_only_if_it_agrees(monkeypatch, imported, given, option, expected):
    monkeypatch.setattr(reading, "launch_request", lambda *_, **__: Request(dict(imported)))
    assert reading.request_of(given, megatron_args="").options.get(option) == expected
