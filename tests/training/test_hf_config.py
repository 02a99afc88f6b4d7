import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simflow.errors import InputError
from simflow.training.job import job_of
from simflow.training.launch.catalogue import model_request
from simflow.training.launch.hf_config import config_options
from simflow.training.launch.hf_config.family import table
from simflow.training.launch.hf_config.special import SPECIAL
from simflow.training.launch.json_file import parse_json
from simflow.training.model.counts import parameters
from tests.damage import QUICK, damaged, result_or_clear_error

SIZE = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8, "vocab_size": 1000}
DENSE = SIZE | {"intermediate_size": 1408, "num_key_value_heads": 2}
MOE = DENSE | {"num_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
MLA = {"kv_lora_rank": 64, "q_lora_rank": None, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
MLA |= {"v_head_dim": 24, "head_dim": 16}
INDEX = {"index_topk": 64, "index_n_heads": 4, "index_head_dim": 16}
LINEAR = {"linear_num_value_heads": 8, "linear_value_head_dim": 32}
LINEAR |= {"linear_num_key_heads": 4, "linear_key_head_dim": 16}
MAMBA = {"mamba_num_heads": 16, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 32}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 128}


def read(model_type, config):
    text = json.dumps({"model_type": model_type} | config, indent=1)
    return config_options(parse_json(text, "config.json"))


def block(group, mult):
    attention = {"n_heads_in_group": group, "no_op": not group}
    return {"attention": attention, "ffn": {"ffn_mult": mult, "no_op": not mult}}


@pytest.mark.parametrize(
    ("model_type", "config", "expected"),
    [
        ("llama", DENSE, {"kv_heads": 2, "ffn": 1408, "norm": "rms", "untied_embeddings": True}),
        ("llama", DENSE | {"max_position_embeddings": 9}, {"seq": None, "head_dim": None}),
        ("qwen", DENSE, {"ffn": 704}),
        ("qwen3", DENSE, {"head_dim": 128, "qk_norm": True}),
        ("gemma", DENSE, {"untied_embeddings": False, "head_dim": 256}),
        ("cohere", DENSE, {"untied_embeddings": False, "norm": "layer", "gated_mlp": True}),
        ("nemotron", DENSE, {"gated_mlp": False, "norm": "layer", "positions": "rope"}),
        (
            "gpt2",
            {"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 99, "attn_pdrop": 0.1},
            {"ffn": 256, "untied_embeddings": False, "positions": "learned", "dropout": True},
        ),
        ("gpt_neox", DENSE, {"positions": "rope", "untied_embeddings": True}),
        ("bloom", SIZE, {"positions": "alibi", "gated_mlp": False}),
        ("mpt", SIZE | {"expansion_ratio": 3}, {"ffn": 1536, "positions": "alibi"}),
        ("mpt", SIZE | {"attn_config": {"alibi": False, "rope": True}}, {"positions": "rope"}),
        ("falcon", SIZE | {"num_kv_heads": 2}, {"kv_heads": 1}),
        ("falcon", SIZE | {"num_kv_heads": 2, "new_decoder_architecture": True}, {"kv_heads": 2}),
        ("RefinedWeb", SIZE | {"n_head_kv": 2}, {"kv_heads": 2}),
        ("baichuan", DENSE, {"positions": "alibi"}),
        ("bert", DENSE | {"is_decoder": True}, {"positions": "learned"}),
        ("bert", DENSE, {"causal": False}),
        (
            "chatglm",
            SIZE
            | {"ffn_hidden_size": 99, "multi_query_attention": True, "multi_query_group_num": 2},
            {"ffn": 99, "kv_heads": 2, "gated_mlp": True},
        ),
        # Windows.
        ("mistral", DENSE, {"window": 4096, "mixers": None}),
        ("mistral", DENSE | {"sliding_window": None}, {"window": None}),
        ("qwen2", DENSE | {"sliding_window": 64}, {"window": None}),
        (
            "qwen2",
            DENSE | {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 3},
            {"window": 64, "mixers": ("full", "full", "full", "window")},
        ),
        ("gemma2", DENSE, {"mixers": ("window", "full"), "window": 4096, "post_norms": True}),
        (
            "gemma3_text",
            DENSE | {"num_hidden_layers": 8, "sliding_window_pattern": 3},
            {"mixers": ("window", "window", "full")},
        ),
        ("cwm", DENSE, {"mixers": ("full", "window", "window", "window")}),
        # Experts.
        (
            "mixtral",
            DENSE | {"num_local_experts": 8, "num_experts_per_tok": 1},
            {"experts": 8, "topk": 1, "ffn": 1408},
        ),
        (
            "qwen2_moe",
            MOE | {"shared_expert_intermediate_size": 384},
            {"ffn": 96, "shared_ffn": 384, "dense_ffn": None},
        ),
        ("qwen3_moe", MOE | {"mlp_only_layers": [0]}, {"dense_layers": 1, "mlps": None}),
        ("qwen3_moe", MOE | {"decoder_sparse_step": 2}, {"mlps": ("dense", "moe")}),
        (
            "llama4_text",
            MOE | {"intermediate_size_mlp": 2048, "interleave_moe_layer_step": 2},
            {"ffn": 1408, "shared_ffn": 1408, "dense_ffn": 2048, "mlps": ("dense", "moe")}
            | {"mixers": ("chunked", "chunked", "chunked", "full"), "window": 8192},
        ),
        (
            "deepseek_v3",
            MOE | MLA | {"n_shared_experts": 2, "first_k_dense_replace": 1},
            {"shared_ffn": 192, "dense_ffn": 1408, "kv_rank": 64, "q_rank": None, "head_dim": 32}
            | {"v_dim": 24, "expert_groups": 8, "group_topk": 4},
        ),
        ("deepseek_v2", MOE | MLA | {"n_group": 1, "topk_group": 1}, {"expert_groups": None}),
        ("deepseek_v32", MOE | MLA | INDEX, {"index_topk": 64, "index_dim": 16, "mixers": None}),
        (
            "deepseek_v4",
            MOE
            | INDEX
            | {"q_lora_rank": 64, "o_lora_rank": 32, "o_groups": 2}
            | {"compress_ratios": [0, 4, 128, 4, 0], "num_nextn_predict_layers": 1},
            {"mixers": ("window", "sparse"), "layer_compression": (0, 4, 128, 4), "out_groups": 2}
            | {"window": 128, "kv_heads": 1, "mtp_layers": None},
        ),
        (
            "longcat_flash",
            MOE | MLA | {"num_layers": 3, "zero_expert_num": 8},
            {"layers": 6, "mlps": ("dense", "moe"), "shared_ffn": 1408, "topk": 2},
        ),
        # Widths by layer.
        (
            "gemma4_text",
            MOE
            | ALTERNATING
            | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
            | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
            {"shared_ffn": 1408, "layer_head_dim": (256, 512), "layer_kv_heads": (2, 1)},
        ),
        (
            "llama",
            DENSE | {"per_layer_config": {"01": {"head_dim": 32}}},
            {"layer_head_dim": (64, 32, 64)},
        ),
        (
            "mimo_v2_flash",
            MOE | {"hybrid_layer_pattern": [0, 1, 1, 0], "moe_layer_freq": [0, 0, 1, 1]},
            {"layer_kv_heads": (2, 4, 4), "dense_layers": 2},
        ),
        (
            "nemotron-nas",
            SIZE | {"block_configs": [block(4, 3), block(None, 1.3), block(8, None), block(4, 3)]},
            {"mixers": ("full", "none", "full"), "mlps": ("dense", "dense", "none")}
            | {"layer_kv_heads": (2, 2, 1), "layer_ffn": (1024, 512, 1024)},
        ),
        # Recurrent layers.
        (
            "qwen3_next",
            MOE | LINEAR | {"full_attention_interval": 2},
            {"mixers": ("linear", "full"), "attention_gate": True, "state_heads": 8}
            | {"state_head_dim": 32, "state_groups": 4, "state_size": 16},
        ),
        (
            "nemotron_h",
            MOE | MAMBA | {"hybrid_override_pattern": "M*E-", "moe_latent_size": 128},
            {"mixers": ("mamba", "full", "none", "none"), "mlps": ("none", "none", "moe", "dense")}
            | {"gated_mlp": False, "expert_latent": 128, "state_groups": 2},
        ),
        # Multimodal files.
        ("llava", {"text_config": {"model_type": "llama"}}, {"layers": 32, "ffn": 11008}),
        ("gemma3", {"text_config": SIZE}, {"kv_heads": 4, "untied_embeddings": False}),
        (
            "qwen3_vl",
            {"text_config": DENSE, "tie_word_embeddings": True},
            {"untied_embeddings": False},
        ),
    ],
)
def test_families(model_type, config, expected):
    options = read(model_type, config).options
    assert {name: options.get(name) for name in expected} == expected


def test_the_weights_of_a_hybrid_by_hand():
    job, _ = job_of(read("qwen3_5_text", DENSE | LINEAR | {"head_dim": 64}).options | {"seq": 8}, 1)
    linear = 512 * (2 * 64 + 3 * 256 + 2 * 8) + 4 * (2 * 64 + 256)
    full = 512 * 64 * (8 + 8 + 2 + 2 + 8)  # Queries, gate, keys, values, output.
    mlps, tables, norms = 4 * 3 * 512 * 1408, 2 * 1000 * 512, 9 * 512
    assert parameters(job) == 3 * linear + full + mlps + tables + norms


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("new", DENSE, "line 2: `model_type` is 'new'.* --layers"),
        (None, DENSE, "no `model_type`"),
        ("t5", DENSE | {"is_encoder_decoder": True}, "an encoder-decoder"),
        ("jamba", DENSE, "Mamba-1"),
        ("gemma4_text", DENSE, "`hidden_size_per_layer_input` is '256'"),
        ("opt", SIZE | {"word_embed_proj_dim": 256}, "`word_embed_proj_dim`"),
        ("lfm2", DENSE | {"layer_types": ["conv"] * 4}, "`layer_types`.* 'conv' layers"),
        ("llama", DENSE | {"per_layer_config": {"1": {"kv_lora_rank": 8}}}, "`kv_lora_rank`"),
        ("olmo2", SIZE, "no `intermediate_size`"),
        ("qwen3_moe", DENSE, "no `num_local_experts`"),
        ("qwen3_moe", MOE | {"num_experts_per_tok": None}, "no `num_experts_per_tok`"),
        ("qwen3_next", MOE, "no `linear_num_value_heads`"),
        ("gemma2", DENSE | ALTERNATING | {"num_hidden_layers": 6}, "4 entries.* 6 layers"),
        ("llama", DENSE | {"num_hidden_layers": 10**12}, "1 to 4,096 layers"),
        ("llama", DENSE | {"hidden_size": 0}, "line 4: `hidden_size` is '0'"),
        (
            "llava",
            {"vision_config": {"hidden_size": 8}, "text_config": {"hidden_size": "x"}},
            "line 7: `hidden_size` is 'x'",
        ),
        (
            "qwen4_text",
            DENSE
            | LINEAR
            | {"indexer_budget": 64, "indexer_n_heads": 4, "indexer_head_dim": 16}
            | {"hc_count": 4, "hc_lowrank": 320},
            "`hc_lowrank`.* of the weights",
        ),
    ],
)
def test_a_shape_that_is_not_known_is_refused_with_its_key(model_type, config, message):
    with pytest.raises(InputError, match=message):
        read(model_type, config)


def test_what_is_not_simulated_is_named():
    assert read("llama", DENSE | {"sliding_window": 64}).not_modelled == ["sliding_window"]
    assert read("falcon", SIZE).not_modelled == ["parallel_attn"]
    wrapped = {"text_config": DENSE, "vision_config": {"depth": 2}}
    assert read("qwen3_vl", wrapped).not_modelled == ["vision_config"]


@pytest.mark.parametrize(
    ("model_type", "config", "note"),
    [
        ("new", DENSE | {"architectures": ["Qwen2ForCausalLM"]}, "read as the Qwen2ForCausalLM"),
        ("llama", SIZE, "leaves out `intermediate_size`"),
        ("glm4_moe", MOE | {"num_nextn_predict_layers": 2}, "--mtp-layers 2"),
        ("llama", DENSE | {"num_attention_heads": 6}, "rounded down"),
    ],
)
def test_what_is_assumed_gets_a_note(model_type, config, note):
    (found,) = read(model_type, config).warnings
    assert note in found


def test_the_table_of_families_is_consistent():
    families = table("families")
    aliases = [each for entry in families.values() for each in entry.get("aliases", "").split()]
    assert len({*families, *aliases}) == len(families) + len(aliases)
    assert {entry["special"] for entry in families.values() if "special" in entry} == set(SPECIAL)


FULL = MOE | MLA | INDEX | LINEAR | ALTERNATING
KEYS = sorted({key for keys in table("keys")["spellings"].values() for key in keys.split()})
ODD = [None, True, -1, 0, 1, 2.5, 10**15, "x", [], [[]], [0, 1, 0, 1], {}, {"0": 1}]


@QUICK
@given(
    st.sampled_from(sorted(table("families"))),
    st.dictionaries(st.sampled_from(KEYS), st.sampled_from(ODD), max_size=2),
)
def test_odd_values_are_read_or_refused(model_type, changes):
    with suppress(InputError):
        assert read(model_type, FULL | changes).options["layers"] > 0


@QUICK
@given(damaged(json.dumps(FULL | {"model_type": "deepseek_v3"}, indent=1)))
def test_a_damaged_config_is_read_or_refused(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "config.json"
    request = result_or_clear_error(lambda file: model_request(str(file)), path, data)
    assert request is None or request.options["layers"] > 0
