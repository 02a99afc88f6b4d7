import json

import pytest
from hypothesis import given

from simflow.errors import InputError
from simflow.training.launch.catalogue import catalogue, model_request
from simflow.training.options import JOB_OPTIONS
from tests.damage import QUICK, damaged, result_or_clear_error

SIZE = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8, "vocab_size": 1000}
LLAMA = SIZE | {"model_type": "llama", "intermediate_size": 1408, "num_key_value_heads": 2}


@pytest.fixture
def read(tmp_path):
    def request(config):
        (tmp_path / "config.json").write_text(json.dumps(config, indent=1))
        return model_request(str(tmp_path))

    return request


def weights(shape):
    hidden, heads = shape["hidden"], shape["heads"]
    head = shape.get("head_dim", hidden // heads)
    attention = 2 * hidden * head * (heads + shape.get("kv_heads", heads))
    if rank := shape.get("kv_rank"):
        rope, value = shape["rope_dim"], shape["v_dim"]
        attention = shape["q_rank"] * (hidden + heads * (head + rope)) + hidden * rope
        attention += rank * (hidden + heads * (head + value)) + heads * value * hidden
    dense = shape.get("dense_layers", 0)
    width = shape.get("ffn", 4 * hidden) * shape.get("experts", 1) + shape.get("shared_ffn", 0)
    widths = (shape["layers"] - dense) * width + dense * shape.get("dense_ffn", 0)
    tables = (1 + shape.get("untied_embeddings", 0)) * shape["vocab"] * hidden
    return shape["layers"] * attention + (2 + shape.get("gated_mlp", 0)) * hidden * widths + tables


@pytest.mark.parametrize("name", catalogue())
def test_each_model_has_the_weights_that_it_is_known_for(name):
    billions = {"mixtral-8x7b": 46.7, "deepseek-v2": 236, "deepseek-v3": 671, "qwen-7b": 7.7}
    size = name.split("-")[1]
    expected = billions.get(name) or float(size[:-1]) / (1000 if size[-1] == "m" else 1)
    options = model_request(name).options
    assert weights(options) / 1e9 == pytest.approx(expected, rel=0.04)
    assert {"seq"} < options.keys() <= JOB_OPTIONS.keys()
    assert catalogue()[name]["source"]


@pytest.mark.parametrize("name", ["Llama_3-70B", "meta-llama/Meta-Llama-3.1-70B-Instruct"])
def test_names_are_taken_in_any_spelling(name):
    assert model_request(name) == model_request("llama3-70b")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lama3-70b", "Did you mean llama3-70b"),
        ("absent.json", "cannot read it"),
        ("x" * 5000, "unknown model"),
        ("", "unknown model"),
        (".", "no config.json"),
    ],
)
def test_a_model_that_is_not_found(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        model_request(name)


MLA = {"kv_lora_rank": 64, "q_lora_rank": None, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
FALCON = SIZE | {"model_type": "falcon", "num_kv_heads": 2, "multi_query": True}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA, {"kv_heads": 2, "ffn": 1408, "gated_mlp": True, "untied_embeddings": True}),
        (LLAMA | {"max_position_embeddings": 131072}, {"seq": None, "head_dim": None}),
        (LLAMA | {"model_type": "qwen"}, {"ffn": 704}),
        (LLAMA | {"model_type": "qwen3", "head_dim": 128}, {"head_dim": 128, "qk_norm": True}),
        (LLAMA | {"model_type": "gemma"}, {"untied_embeddings": False, "head_dim": 256}),
        ({"model_type": "llava", "text_config": LLAMA}, {"layers": 4, "norm": "rms"}),
        (LLAMA | {"num_local_experts": 8, "num_experts_per_tok": 2}, {"experts": 8, "ffn": 1408}),
        (
            LLAMA
            | {"num_experts": 60, "moe_intermediate_size": 96}
            | {"shared_expert_intermediate_size": 384},
            {"ffn": 96, "shared_ffn": 384, "dense_ffn": None},
        ),
        (
            LLAMA
            | {"n_routed_experts": 16, "moe_intermediate_size": 96, "n_shared_experts": 2}
            | {"first_k_dense_replace": 1, "head_dim": 16, **MLA},
            {"shared_ffn": 192, "dense_ffn": 1408, "kv_rank": 64, "q_rank": None, "head_dim": 32},
        ),
        (
            {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "attn_pdrop": 0.1},
            {"hidden": 64, "untied_embeddings": False, "positions": "learned", "dropout": True},
        ),
        (SIZE | {"model_type": "gpt_neox"}, {"positions": "rope", "untied_embeddings": True}),
        (SIZE | {"model_type": "bloom"}, {"positions": "alibi", "gated_mlp": False}),
        (
            {"model_type": "mpt", "n_layers": 2, "d_model": 64, "n_heads": 4, "expansion_ratio": 3},
            {"ffn": 192, "positions": "alibi"},
        ),
        (FALCON, {"kv_heads": 1}),
        (FALCON | {"new_decoder_architecture": True}, {"kv_heads": 2}),
    ],
)
def test_families(read, config, expected):
    request = read(config)
    assert {name: request.options.get(name) for name in expected} == expected
    assert not request.warnings


def test_what_is_not_simulated_is_named(read):
    assert read(LLAMA | {"sliding_window": 4096}).not_modelled == ["sliding_window"]
    assert not read(LLAMA | {"sliding_window": 4096, "use_sliding_window": False}).not_modelled
    assert "read as GPT" in read(SIZE | {"model_type": "new"}).warnings[0]


def test_a_bad_value_is_named_with_its_line(read):
    with pytest.raises(InputError, match="line 3: `hidden_size` is '0'"):
        read(LLAMA | {"hidden_size": 0})


@QUICK
@given(damaged(json.dumps(LLAMA | {"num_experts": 4} | MLA, indent=1)))
def test_a_damaged_config_is_read_or_refused(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "config.json"
    request = result_or_clear_error(lambda file: model_request(str(file)), path, data)
    assert request is None or request.options["layers"] > 0
