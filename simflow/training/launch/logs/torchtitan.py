"""torchtitan's log. Its start-up lines become the keys of its TOML, and its rates become times."""

import math
import re
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

from simflow.files import StrPath
from simflow.training.launch.flags import Flag
from simflow.training.launch.frameworks.sources import Source
from simflow.training.launch.frameworks.tables import KeyReader, framework_named
from simflow.training.launch.launch_command import Launch
from simflow.training.launch.logs.log import (
    COUNT,
    NUMBER,
    PeakMemory,
    Step,
    TrainingLog,
    all_lines,
    around,
    last,
)

MARKS = ("[titan]", " tps:", " wps:", "\ttps:")
_RATE = re.compile(r"[ \t][tw]ps:[ \t]*+([0-9][0-9,]{0,14}+)(?=[ \t]++\w)")
_CLOCK = re.compile(r"(\d\d):(\d\d):(\d\d)[,.](\d{3})")
_DAY_S = 86_400
_DEGREES = {
    "pp": "pipeline_parallel_degree",
    "dp_replicate": "data_parallel_replicate_degree",
    "dp_shard": "data_parallel_shard_degree",
    "cp": "context_parallel_degree",
    "tp": "tensor_parallel_degree",
    "ep": "expert_parallel_degree",
    "etp": "expert_tensor_parallel_degree",
}
# For a line, the key that it shows and its value. Without a value, the line's own is used.
_LINES = (
    (rf"local batch size {COUNT}", "training.local_batch_size", ""),
    (rf"global batch size {COUNT}", "training.global_batch_size", ""),
    (rf"sequence length {COUNT}", "training.seq_len", ""),
    (r"Applied (full|selective) activation checkpointing", "activation_checkpoint.mode", ""),
    ("Compiling each TransformerBlock", "compile.enable", "true"),
    ("Compiling the loss function", "compile.components", "model loss"),
    ("Async Tensor Parallelism", "parallelism.enable_async_tensor_parallel", "true"),
    (r"Float8 [\w ]{0,40}training active|Swapped to Float8Linear", "model.converters", "float8"),
    ("Swapped to MXLinear", "model.converters", "mx"),
    ("enable_fsdp_float8_all_gather=True", "float8.enable_fsdp_float8_all_gather", "true"),
    (r"Float8 training active with recipe (\w{1,40})", "float8.recipe_name", ""),
    ("Applied CPU Offloading", "training.enable_cpu_offload", "true"),
    (r"Using pipeline schedule (\w{1,40})", "parallelism.pipeline_parallel_schedule", ""),
    (rf"schedule \w++ with {COUNT} microbatches", "parallelism.pipeline_parallel_microbatches", ""),
)
_WHEN_UNSAID = {
    "training.local_batch_size": 1,
    "activation_checkpoint.mode": "none",
    "activation_checkpoint.selective_ac_option": "op",
    "compile.components": "model",
}
_SELECTIVE_NOTE = (
    "The log does not say which selective checkpointing it has, so it is taken to be by operator."
    " For every second layer, give --recompute full --recompute-interval 2."
)


def read(text: str, path: StrPath) -> TrainingLog:
    mesh = _mesh(text)
    keys = {key: value or found[1] for line, key, value in _LINES if (found := last(line, text))}
    keys |= {f"parallelism.{_DEGREES[name]}": str(size) for name, size in mesh.items()}
    log = TrainingLog(
        path,
        partial(_source, path, *_model(text, keys)),
        no_job="" if mesh else "it lacks the start-up lines that give the mesh and the batch",
        no_steps="line with `tps:`",
    )
    if keys.get("activation_checkpoint.mode") == "selective":
        log.warnings.append(_SELECTIVE_NOTE)
    if count := last(r"size: ([0-9][0-9,]{0,20}) total parameters", text):
        log.parameters = int(count[1].replace(",", ""))
    if retries := last(rf"{COUNT} \w++ memory allocation retries", text):
        log.allocator_retries = int(retries[1])
    lines = list(_step_lines(text))
    if reserved_gb := max((each[2] for each in lines), default=0):
        log.memory = [PeakMemory(reserved_gb=reserved_gb)]
    tokens = math.prod(int(keys.get(f"training.{x}", 0)) for x in ("global_batch_size", "seq_len"))
    gpus = math.prod(size for name, size in mesh.items() if name not in ("ep", "etp"))
    log.gpu_tokens = tokens / gpus if tokens and mesh and gpus else _tokens_by_clock(lines)
    log.is_per_token = not log.gpu_tokens
    log.steps = [step._replace(time_s=step.time_s * (log.gpu_tokens or 1)) for step, _, _ in lines]
    log.keep_steady()
    return log


def _step_lines(text: str) -> Iterator[tuple[Step, float | None, float]]:
    """Each with the time of one token on one GPU, its time of day, and the GiB reserved."""
    for found in all_lines(_RATE, text):
        before, rate = around(found)[0], int(found[1].replace(",", ""))
        if number := re.search(rf"(?<!validate )step:[ \t]*+{COUNT}", before):
            clock, memory = _CLOCK.search(before), re.search(rf"memory:\s*+{NUMBER}GiB", before)
            parts = zip(map(int, clock.groups()), (3600, 60, 1, 1e-3), strict=True) if clock else ()
            clock_s = sum(count * unit_s for count, unit_s in parts) if clock else None
            yield (
                Step(int(number[1]), rate and 1 / rate),
                clock_s,
                float(memory[1]) if memory else 0,
            )


def _tokens_by_clock(lines: list[tuple[Step, float | None, float]]) -> float | None:
    """A line's rate, times the seconds since the line before it."""
    tokens = [
        (end_s - start_s) % _DAY_S / (step.number - earlier.number) / step.time_s
        for (earlier, start_s, _), (step, end_s, _) in pairwise(lines)
        if start_s and end_s and step.time_s and step.number and earlier.number
        if step.number > earlier.number
    ]
    return statistics.median(tokens) if tokens else None


def _mesh(text: str) -> dict[str, int]:
    found = last(r"Building (?:\d-D )?device mesh with ([^\n]{0,300})", text)
    if found is None:
        return {}
    sizes = {name: int(size) for name, size in re.findall(rf"(\w+)={COUNT}", found[1])}
    numbers = map(int, re.findall(rf"\b{COUNT}\b", found[1]))
    sizes = sizes or dict(zip(re.findall(r"'(\w+)'", found[1]), numbers, strict=False))
    if "dp_shard_in_ep" in sizes:  # The mesh does not show whether TP's ranks split experts too.
        sizes["ep"] = sizes["dp_shard_in_ep"] * sizes.get("cp", 1)
    shards = ("dp", "dp_shard", "dp_shard_mod_ep", "dp_shard_in_ep")
    sizes["dp_shard"] = math.prod(sizes.get(name, 1) for name in shards)
    return {name: size for name, size in sizes.items() if name in _DEGREES}


def _model(text: str, keys: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The keys with a flavour that the table knows. Any other Llama is given by its sizes."""
    found = last(r"(?:Building|Model) ([\w.-]{1,60}) ([\w.-]{1,60}) (?:with \w*Args|size:)", text)
    if found is None:
        return keys, {}
    name = f"{found[1]} {found[2]}".lower()
    listed = last(r"ModelArgs\(([^\n]{0,3000})", text)
    sizes = dict(re.findall(rf"(\w+)={NUMBER}", listed[1])) if listed else {}
    needed = ("dim", "n_layers", "n_heads", "vocab_size", "multiple_of")
    is_llama = re.fullmatch(r"llama[23]?", found[1]) and all(
        sizes.get(x, "").isdigit() for x in needed
    )
    if any(re.fullmatch(pattern, name) for pattern in framework_named("torchtitan").models):
        return keys | {"model.name": found[1], "model.flavor": found[2]}, {}
    if not is_llama:
        return keys, {}
    width = int(float(sizes.get("ffn_dim_multiplier", 1)) * (8 * int(sizes["dim"]) // 3))
    return keys, {
        "num-layers": sizes["n_layers"],
        "hidden-size": sizes["dim"],
        "num-attention-heads": sizes["n_heads"],
        "num-key-value-heads": sizes.get("n_kv_heads", sizes["n_heads"]),
        "ffn-hidden-size": str(width + -width % max(int(sizes["multiple_of"]), 1)),
        "vocab-size": sizes["vocab_size"],
        **dict.fromkeys(("swiglu", "untie-embeddings-and-output-weights"), "true"),
    }


def _source(path: StrPath, keys: dict[str, str], shape: dict[str, str]) -> Source:
    """A log says what was switched on, so a file's defaults do not hold for what it leaves out."""
    framework = framework_named("torchtitan")
    unknown = ("model.name", "model.flavor", "training.seq_len")
    defaults = {key: value for key, value in framework.defaults.items() if key not in unknown}
    framework = replace(framework, defaults=defaults | _WHEN_UNSAID)
    layer = {key: Flag(key, [value], path) for key, value in keys.items()}
    flags = {name: Flag(f"--{name}", [value], path) for name, value in shape.items()}
    return Source(Launch(flags, inputs=[str(path)]), [KeyReader(framework, [layer], {})], "")
