"""Compares simflow's reading of config.json with the model that transformers builds from it.

Needs torch and transformers beside simflow. docs/models.md has the method and the figures.
"""

import argparse
import copy
import csv
import importlib
import json
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from simflow.errors import InputError
from simflow.training.job import Job, job_of
from simflow.training.launch.hf_config import config_options
from simflow.training.launch.json_file import parse_json
from simflow.training.model.counts import parameters
from simflow.training.options import Mixer

torch = importlib.import_module("torch")
transformers = importlib.import_module("transformers")
auto = importlib.import_module("transformers.models.auto.modeling_auto")

Values = dict[str, Any]

TOLERANCE, FILE_TOLERANCE = 0.02, 0.01
NO_ATTENTION = {"mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm"}
NOT_TEXT = {"whisper", "trocr", "musicgen", "musicgen_melody"}
# transformers cannot build these types' defaults, which leave a key unset.
COMPLETIONS: dict[str, Values] = {
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "dots1": {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "reformer": {"is_decoder": True},
}
_RESIZED = {
    "num_hidden_layers": 13,
    "hidden_size": 3072,
    "num_attention_heads": 24,
    "num_key_value_heads": 6,
    "num_local_experts": 48,
    "n_routed_experts": 48,
    "num_experts": 48,
    "num_experts_per_tok": 3,
    "vocab_size": 300_000,
}
_MIXERS = {
    "sliding_attention": {Mixer.WINDOW},
    "chunked_attention": {Mixer.CHUNKED},
    "indexed_attention": {Mixer.SPARSE},
    "full_attention": {Mixer.FULL},
    "linear_attention": {Mixer.LINEAR, Mixer.MAMBA},
}


class Built(NamedTuple):
    config: Any
    """The text model's."""
    weights: int
    topk: set[int]


def built(config: Any) -> Built | None:
    """None if transformers cannot build it."""
    try:
        text = config.get_text_config()
        with torch.device("meta"):
            if type(text) in auto.MODEL_FOR_CAUSAL_LM_MAPPING:
                parts = [transformers.AutoModelForCausalLM.from_config(text)]
            elif type(config) in auto.MODEL_FOR_CAUSAL_LM_MAPPING:
                parts = [transformers.AutoModelForCausalLM.from_config(config)]
            else:
                model = transformers.AutoModelForImageTextToText.from_config(config)
                parts = [model.get_decoder(), model.get_output_embeddings()]
        whole = torch.nn.ModuleList(parts)
    except Exception:  # Its checks raise errors of every kind.
        return None
    topk = {each.top_k for each in whole.modules() if isinstance(vars(each).get("top_k"), int)}
    return Built(text, sum(each.numel() for each in whole.parameters()), topk)


def job_in(text: str, seq: int) -> Job:
    return job_of(config_options(parse_json(text, None)).options | {"seq": seq}, 1)[0]


def verdict(text: str, model: Built) -> tuple[str, str]:
    positions = getattr(model.config, "max_position_embeddings", 0)
    try:
        job = job_in(text, positions if 0 < (positions or 0) < 1 << 26 else 2048)
    except InputError as error:
        return "refused", str(error).partition(". Give the nearest")[0]
    if abs(error_share := parameters(job) / model.weights - 1) > TOLERANCE:
        return "wrong", f"{error_share:+.1%} weights"
    # LongCat's idle experts are left out of --topk.
    has_topk = job.model.experts and model.topk and not hasattr(model.config, "zero_expert_num")
    if has_topk and job.model.topk not in model.topk:
        return "wrong", f"top-{job.model.topk}, not {model.topk}"
    kinds = getattr(model.config, "layer_types", None) or []
    for layer, (kind, shape) in enumerate(zip(kinds, job.shapes, strict=False)):
        if shape.mixer not in _MIXERS.get(kind, {shape.mixer}):
            return "wrong", f"layer {layer} is {shape.mixer}, not {kind}"
    return "right", ""


def config_of(model_type: str, values: Values) -> Any:
    try:
        return transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(values))
    except Exception:
        return None


def resized(config: Any) -> Any:
    """The same type with other dimensions, and its other keys at their defaults."""
    stated = config.to_dict()
    keys = {config.attribute_map.get(key, key): value for key, value in _RESIZED.items()}
    values = {key: value for key, value in keys.items() if stated.get(key)}
    if "kv_lora_rank" in stated:
        values["num_key_value_heads"] = _RESIZED["num_attention_heads"]
    return config_of(config.model_type, COMPLETIONS.get(config.model_type, {}) | values)


def edits(values: Values) -> Iterator[tuple[str, Values]]:
    """The file with one key left out, switched or doubled."""
    for key, value in values.items():
        if key != "model_type" and not key.endswith(("_id", "eps")):
            yield f"no {key}", {other: each for other, each in values.items() if other != key}
            if isinstance(value, int):
                changed = not value if isinstance(value, bool) else 2 * value or 2
                yield f"{key} = {changed}", values | {key: changed}


def trials(model_type: str, with_edits: bool) -> Iterator[tuple[str, str, tuple[str, str]]]:
    """Each trial's group, what it changed, and its verdict."""
    config = config_of(model_type, COMPLETIONS.get(model_type, {}))
    if (model := built(config)) is None:
        yield "saved", "", ("not built", "")
        return
    yield "saved", "", (saved := verdict(config.to_json_string(), model))
    yield "to_dict", "", verdict(json.dumps(config.to_dict(), default=str), model)
    if saved[0] == "refused" or not (model := built(other := resized(model.config))):
        return
    yield "resized", "", verdict(other.to_json_string(), model)
    unchanged = json.loads(other.to_json_string())
    for edit, values in edits(unchanged) if with_edits else ():
        if (edited := config_of(other.model_type, values)) is None:
            continue
        is_same = json.loads(edited.to_json_string()) == unchanged
        if again := model if is_same else built(edited):
            yield "edited", edit, verdict(json.dumps(values), again)


def is_decoder(model_type: str) -> bool:
    """Whether transformers offers it neither as a masked LM nor as an encoder-decoder."""
    others = (
        auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES | auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    )
    # Some audio models with a decoder-only text model are listed as sequence-to-sequence.
    return (
        model_type not in others
        or "text_config" in transformers.CONFIG_MAPPING[model_type].sub_configs
    )


def compare_types(only: list[str], with_edits: bool) -> int:
    causal = list(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    wrappers = [t for t in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if t not in causal]
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for model_type in only or causal + wrappers:
        is_causal = model_type in causal
        for group, edit, (result, why) in trials(model_type, with_edits and is_causal):
            rows = [f"{'causal LM' if is_causal else 'multimodal'} types, {group}"]
            is_text = is_causal and model_type not in NO_ATTENTION | NOT_TEXT
            if group == "saved" and is_text:
                rows += ["  text with attention", *["  decoder-only"] * is_decoder(model_type)]
            for row in rows:
                counts[row][result] += 1
            if result == "wrong" or (result != "right" and group in ("saved", "resized")):
                print(f"{model_type} ({edit or group}): {result} {why}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for row, count in counts.items():
        share = count["right"] / max(count.total() - count["not built"], 1)
        print(f"{row:28} {share:6.1%} right  {dict(count)}")
    return sum(count["wrong"] for row, count in counts.items() if "edited" not in row)


def compare_files(folder: Path) -> int:
    errors = []
    for row in csv.DictReader((folder / "hf_counts.csv").read_text().splitlines()):
        text = (folder / "hf" / row["file"]).read_text()
        if row["parameters"]:
            job = job_in(text, json.loads(text).get("n_positions", 2048))
            errors.append((abs(parameters(job) / int(row["parameters"]) - 1), row["file"]))
    print(f"{len(errors)} files; the largest error is {max(errors)[0]:.2%}, in {max(errors)[1]}")
    return sum(error > FILE_TOLERANCE for error, _ in errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="Only these model types.")
    parser.add_argument("--edits", action="store_true", help="Also change each key in turn.")
    parser.add_argument("--files", type=Path, help="A folder with hf/*.json and hf_counts.csv.")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    wrong = compare_types(arguments.types, arguments.edits)
    sys.exit(bool(wrong + (compare_files(arguments.files) if arguments.files else 0)))


if __name__ == "__main__":
    main()
