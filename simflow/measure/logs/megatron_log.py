"""The time of a training step, and the job's arguments, from the log that Megatron prints."""

import re
import shlex
import statistics
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from simflow.errors import InputError, located
from simflow.files import STDIN, StrPath, read_text
from simflow.measure.logs.measurement import MAX_FILE_MIB, check_count
from simflow.training.launch.flags import MEGATRON, NOT_MODELLED

MAX_ITERATION_LINES = 1_000_000
_MOST_ARGUMENTS = 5000
_MOST_STEP_S = 1e6
_WARM_UP_LINES = 2  # Kernels are compiled and buffers allocated in the first steps.
_UNSTEADY_SPREAD = 0.1
_PHRASE = "elapsed time per iteration"
# The bar after the number shows that the line was not cut off inside it.
_TIME = re.compile(_PHRASE + r" \((m?s)\):[ \t]*+([^\s|]{0,40}+)[ \t]*+(\|?)")
_ITERATION = re.compile(r"iteration[ \t]++([0-9]{1,12})[ \t]*+/")
_BATCH = re.compile(r"global batch size:[ \t]*+([0-9]{1,12})[ \t]*+\|")
_SKIPPED = re.compile(r"number of skipped iterations:[ \t]*+[1-9]")
_TABLE_START = re.compile(r"--- arguments ---")
_TABLE_ROW = re.compile(r" ([a-z][a-z0-9_]{0,80}+) \.{3,60}+ ([^\n]{0,20000}+)")
# The table lists the names that flags store to. These flags store False, or under another name.
_FLAG_IF_FALSE = {
    "overlap_p2p_comm": "no-overlap-p2p-communication",
    "create_attention_mask_in_dataloader": "no-create-attention-mask-in-dataloader",
    "apply_rope_fusion": "no-rope-fusion",
    "bias_swiglu_fusion": "no-bias-swiglu-fusion",
    "bias_gelu_fusion": "no-bias-gelu-fusion",
}
_RENAMED = {"fp8": "fp8-format"}
_ON_THE_CLUSTER = ("deepspeed-config",)


@dataclass(frozen=True)
class MegatronLog:
    step_time_s: float
    """The median over the steady iterations."""
    iterations: int
    """How many logged times that is."""
    global_batch: int | None
    arguments: str | None
    """Those in the log's table that bear on a step, as flags, with `--world-size`."""
    warnings: list[str]


@dataclass(frozen=True)
class _Iteration:
    number: int | None
    time_s: float
    global_batch: int | None
    was_skipped: bool


def is_megatron_log(path: StrPath) -> bool:
    """False for what cannot be read, and for stdin and pipes, which can be read only once."""
    try:
        if str(path) == STDIN or not Path(path).is_file():
            return False
        text = read_text(path, MAX_FILE_MIB)
    except (InputError, OSError):
        return False
    return _PHRASE in text or _TABLE_START.search(text) is not None


def read_megatron_log(path: StrPath) -> MegatronLog:
    text = read_text(path, MAX_FILE_MIB)
    warnings: list[str] = []
    with located(path):
        check_count(text.count(_PHRASE), MAX_ITERATION_LINES, "iteration lines")
        steps = _steady(_last_run(_steps(text, warnings), warnings), warnings)
    times_s = [step.time_s for step in steps]
    median_s = statistics.median(times_s)
    spread = statistics.median(abs(time_s - median_s) for time_s in times_s) / median_s
    if spread > _UNSTEADY_SPREAD:
        warnings.append(
            f"The step time is not steady: it is typically {spread:.0%} off its median."
        )
    return MegatronLog(median_s, len(steps), steps[-1].global_batch, _arguments(text), warnings)


def _steps(text: str, warnings: list[str]) -> list[_Iteration]:
    steps, damaged = [], 0
    for found in _TIME.finditer(text):
        try:
            time_s = float(found[2]) / (1000 if found[1] == "ms" else 1)
        except ValueError:
            time_s = 0
        if not (found[3] and 0 < time_s < _MOST_STEP_S):
            damaged += 1
            continue
        before = text[max(found.start() - 200, 0) : found.start()].rpartition("\n")[2]
        after = text[found.end() : found.end() + 1000].partition("\n")[0].partition(_PHRASE)[0]
        numbers, batch = _ITERATION.findall(before), _BATCH.search(after)
        number, was_skipped = int(numbers[-1]) if numbers else None, bool(_SKIPPED.search(after))
        steps.append(_Iteration(number, time_s, int(batch[1]) if batch else None, was_skipped))
    if not steps:
        raise InputError(
            f"it has no whole line with `{_PHRASE}`",
            "Give the log of the last rank, which prints them, or give --step-time",
        )
    if damaged:
        warnings.append(f"Damaged iteration lines are left out: {damaged}.")
    return steps


def _last_run(steps: list[_Iteration], warnings: list[str]) -> list[_Iteration]:
    """A log that was appended to starts counting again. Several ranks may print one iteration."""
    run: list[_Iteration] = []
    restarts = 0
    for step in steps:
        previous = run[-1].number if run else None
        if previous is None or step.number is None or step.number > previous:
            run.append(step)
        elif step.number < previous:
            run, restarts = [step], restarts + 1
    if restarts:
        warnings.append(f"The log holds {restarts + 1} runs; the last is used.")
    return run


def _steady(steps: list[_Iteration], warnings: list[str]) -> list[_Iteration]:
    if len(steps) == 1:
        warnings.append("The log has one iteration line, so its time may include start-up.")
    steps = steps[min(_WARM_UP_LINES, len(steps) // 2) :]
    batch = next((step.global_batch for step in reversed(steps) if step.global_batch), None)
    same = [step for step in steps if step.global_batch == batch]
    if any(step.global_batch not in (None, batch) for step in steps):
        warnings.append(f"The global batch changes; only the iterations at {batch} are used.")
    # A step that overflowed in fp16 leaves out the optimizer.
    return [step for step in same if not step.was_skipped] or same or steps


def _arguments(text: str) -> str | None:
    start = text.rfind(_TABLE_START.pattern)
    if start < 0:
        return None
    end = text.find("end of arguments", start)
    rows = _TABLE_ROW.finditer(text, start, len(text) if end < 0 else end)
    words = []
    for key, value in {row[1]: row[2].strip() for row in islice(rows, _MOST_ARGUMENTS)}.items():
        name = _RENAMED.get(key, key.replace("_", "-"))
        if value == "False" and key in _FLAG_IF_FALSE:
            words.append(f"--{_FLAG_IF_FALSE[key]}")
        elif value in ("False", "None", "", "[]") or name in _ON_THE_CLUSTER:
            continue
        elif name in MEGATRON or (name in NOT_MODELLED and value != "0"):
            words += [f"--{name}", *_values(name, value)]
    return shlex.join(words) or None


def _values(name: str, value: str) -> list[str]:
    """From Python's printing of them: `True`, `['p2p']`, `AttnBackend.auto`."""
    if name == "moe-layer-freq":
        return [value]
    if value == "True":
        return []
    return re.findall(r"[^\s,\[\]{}']+", re.sub(r"^[A-Z]\w+\.(?=[a-z])", "", value))
