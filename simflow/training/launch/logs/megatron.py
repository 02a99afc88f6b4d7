"""The log of Megatron-LM since 2020, of its forks, and of Megatron-Bridge."""

import math
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice, takewhile

from simflow.errors import InputError, quoted
from simflow.files import StrPath
from simflow.training.launch.flags import MEGATRON, NOT_MODELLED, Flag
from simflow.training.launch.frameworks.sources import Source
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

_PHRASE = "elapsed time per iteration"
_TABLE_START = "--- arguments ---"
MARKS = (f"{_PHRASE} (", _TABLE_START)
_MOST_ARGUMENTS = 5000
_MOST_TIMERS = 100
# The bar after the number shows that the line was not cut off inside it.
_TIME = re.compile(_PHRASE + rf" \((m?s)\):[ \t]*+(?:{NUMBER}[ \t]*+\|)?")
_ITERATION = re.compile(rf"iteration[ \t]++{COUNT}[ \t]*+/")
_BATCH = re.compile(rf"global batch size:[ \t]*+{COUNT}[ \t]*+\|")
_SKIPPED = re.compile(rf"number of skipped iterations:[ \t]*+{COUNT}")
_MEMORY = re.compile(r"memory \(([MG])B\)[ \t]*+\|")
_TIMER = re.compile(rf"([a-z][\w/-]{{0,60}}+)[ \t.]*+:[ \t]*+\(?{NUMBER}(?:,[ \t]*+{NUMBER})?")
_TABLE_ROW = re.compile(
    r"(?<![\w.-])([A-Za-z]\w{0,80}+)[ \t]++(?:\.{1,60}+[ \t]++|(?<=\w{48}  ))([^\n]{0,20000}+)"
)
# The table lists the names that flags store to. These flags store False, or under another name.
_FLAG_IF_FALSE = {
    "overlap_p2p_comm": "no-overlap-p2p-communication",
    "create_attention_mask_in_dataloader": "no-create-attention-mask-in-dataloader",
    "apply_rope_fusion": "no-rope-fusion",
    "bias_swiglu_fusion": "no-bias-swiglu-fusion",
    "bias_gelu_fusion": "no-bias-gelu-fusion",
    "torch_fsdp2_reshard_after_forward": "torch-fsdp2-no-reshard-after-forward",
    "pad_vocab_size": "no-pad-vocab-size",
}
_RENAMED = {
    "fp8": "fp8-format",
    "fp4": "fp4-format",
    "batch_size": "micro-batch-size",
    "pipe_parallel_size": "pipeline-model-parallel-size",
    "microbatch_group_size_per_vp_stage": "microbatch-group-size-per-virtual-pipeline-stage",
}
# Megatron fills these in from another argument, and they matter only where they differ from it.
_FOLLOWS = {
    "tensor_parallel_num_weight_shards": "tensor_model_parallel_size",
    "tensor_parallel_num_sequence_shards": "tensor_model_parallel_size",
    "expert_tensor_parallel_num_weight_shards": "expert_tensor_parallel_size",
}
_ON_THE_CLUSTER = ("deepspeed-config",)
_WHOLE_VALUES = ("moe-layer-freq", "linear-attention-freq", "window-attn-skip-freq")
_GROWING_BATCH = ("rampup-batch-size", "step-batch-size-schedule")
_SINCE_2024 = ("use_legacy_models", "attention_backend")


def read(text: str, path: StrPath) -> TrainingLog:
    if built := last(r"building (BERT|T5|Retro|ViT|a multimodal) model", text):
        fix = "simflow simulates only the training of decoder-only language models"
        raise InputError(f"the log says {quoted(built[0])}", fix)
    table = _table(text, path)
    log = TrainingLog(
        path,
        Source,
        no_job="" if table else "it has no table of arguments, which only the first rank prints",
        no_steps=f"line with `{_PHRASE}`, which is in the log of the last rank",
        steps=list(_steps(text)),
        memory=list(_memory(text)),
        timers_ms=_timers(text),
    )
    log.keep_steady()
    if retries := last(rf"mem-alloc-ret\w++:[ \t]*+{COUNT}", text):
        log.allocator_retries = int(retries[1])
    if table:
        flags = _flags(table) | _outside_the_table(table, text, log)
        if log.global_batch:
            flags = {name: flag for name, flag in flags.items() if name not in _GROWING_BATCH}
        log.source = partial(Source, Launch(flags, inputs=[str(path)]), [], "megatron")
    return log


def _steps(text: str) -> Iterator[Step]:
    for found in all_lines(_TIME, text):
        before, after = around(found)
        after = after.partition(_PHRASE)[0]
        numbers, batch, skipped = (
            _ITERATION.findall(before),
            _BATCH.search(after),
            _SKIPPED.search(after),
        )
        yield Step(
            int(numbers[-1]) if numbers else None,
            float(found[2] or 0) / (1000 if found[1] == "ms" else 1),
            int(batch[1]) if batch else None,
            int(skipped[1]) if skipped else 0,
        )


def _memory(text: str) -> Iterator[PeakMemory]:
    """Megatron's MB are MiB, and Bridge's gigabytes are decimal."""
    by_rank: dict[int | None, PeakMemory] = {}
    for found in all_lines(_MEMORY, text):
        before, after = around(found)
        ranks, unit_gb = (
            re.findall(rf"\[Rank {COUNT}\]", before),
            2**-10 if found[1] == "M" else 1e9 / 2**30,
        )
        peaks = (
            re.search(rf"max[ -]{kind}(?:-gigabytes)?:[ \t]*+{NUMBER}", after.partition("[Rank")[0])
            for kind in ("allocated", "(?:reserved|cached)")
        )
        allocated, reserved = (float(peak[1]) * unit_gb if peak else None for peak in peaks)
        rank = int(ranks[-1]) if ranks else None
        if allocated or reserved:
            by_rank[rank] = PeakMemory(rank, allocated, reserved)
    yield from by_rank.values()


def _timers(text: str) -> dict[str, tuple[float, float]]:
    """The last report: one line before 2023, and a line for each timer since."""
    found = last(r"time (?:across ranks \(ms\):|\(ms\) \|)", text)
    if found is None:
        return {}
    first, *others = text[found.end() : found.end() + 200 * _MOST_TIMERS].split("\n")
    rows = (
        [first] if first.strip() else [*takewhile(lambda row: "..: " in row, filter(None, others))]
    )
    timers = islice(_TIMER.finditer("\n".join(rows)), _MOST_TIMERS)
    return {each[1]: (float(each[2]), float(each[3] or each[2])) for each in timers}


def _table(text: str, path: StrPath) -> dict[str, Flag]:
    start = text.rfind(_TABLE_START)
    if start < 0:
        return {}
    end = text.find("end of arguments", start)
    table, line = {}, text.count("\n", 0, start) + 1
    for row in islice(
        _TABLE_ROW.finditer(text, start, len(text) if end < 0 else end), _MOST_ARGUMENTS
    ):
        line, start = line + text.count("\n", start, row.start()), row.start()
        table[row[1]] = Flag(row[1], [row[2].strip()], path, line)
    return table


def _flags(table: dict[str, Flag]) -> dict[str, Flag]:
    flags = {}
    for key, row in table.items():
        name, value = _RENAMED.get(key, key.replace("_", "-")), row.values[0]
        if key == "batch_size" and "micro_batch_size" in table:
            continue
        if key in _FOLLOWS and row.values in (["1"], table.get(_FOLLOWS[key], row).values):
            continue
        if value == "False" and key in _FLAG_IF_FALSE:
            name, value = _FLAG_IF_FALSE[key], "True"
        elif value in ("False", "None", "", "[]") or name in _ON_THE_CLUSTER:
            continue
        if name in MEGATRON or name == "spec" or (name in NOT_MODELLED and value != "0"):
            flags[name] = Flag(f"--{name}", _values(name, value), row.path, row.line)
    return flags


def _values(name: str, value: str) -> list[str]:
    """From Python's printing of them: `True`, `['p2p']`, `AttnBackend.auto`."""
    if name in _WHOLE_VALUES:
        return [value]
    if value == "True":
        return []
    return re.findall(r"[^\s,\[\]{}']+", re.sub(r"^[A-Z]\w+\.(?=[a-z])", "", value))


def _outside_the_table(table: dict[str, Flag], text: str, log: TrainingLog) -> dict[str, Flag]:
    """What the other lines say, and what the table says by having no row for it."""
    said = {key: row.values[0] for key, row in table.items()}
    values: dict[str, list[str]] = {}
    is_core = said.get("use_mcore_models") == "True" or "deprecated_use_mcore_models" in said
    if not is_core and not said.keys() & _SINCE_2024:
        values["use-legacy-models"] = []
        if not said.keys() & {"use_mcore_models", "create_attention_mask_in_dataloader"}:
            values["no-create-attention-mask-in-dataloader"] = []  # Each rank built its own.
    if vocabulary := last(rf"padded vocab \(size: \d++\)[^\n(]*+\(new size: {COUNT}\)", text):
        values["padded-vocab-size"] = [vocabulary[1]]
    if said.get("deepspeed") == "True":
        if stage := last(r"zero_optimization_stage \.++ ([0-3])", text):
            values["zero-stage"] = [stage[1]]
        log.warnings.append("DeepSpeed's own file is not in the log. Give it with --deepspeed.")
    # During a ramp-up, the iterations' own batch is smaller than the table's.
    batch = log.global_batch
    sizes = [said.get(key, "") for key in ("batch_size", "gas", "world_size")]
    splits = [said.get(key, "1") for key in ("model_parallel_size", "pipe_parallel_size")]
    if not batch and all(re.fullmatch(COUNT, each) for each in sizes + splits):
        batch = math.prod(map(int, sizes)) // math.prod(max(int(each), 1) for each in splits)
    if batch:
        values["global-batch-size"] = [str(batch)]
    return {name: Flag(f"--{name}", each, log.path) for name, each in values.items()}
