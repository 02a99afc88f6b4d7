"""NeMo's log, and MLPerf's of it: the configuration that they print, and the times of steps."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import takewhile

from simflow.files import StrPath
from simflow.training.launch.frameworks.sources import Source, nemo_source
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

MARKS = ("train_step_timing in s", '"train_step_time"', "[NeMo I ", ":::MLLOG")
_MOST_CHARACTERS = 1 << 18  # On each side of the key by which the configuration is found.
_MLPERF_TIME = re.compile(rf'"train_step_time":[ \t]*+(?:{NUMBER}(?=[,}}]))?')
_TIME = re.compile(rf"train_step_timing in s[=:][ \t]*+{NUMBER}")
_RANK = re.compile(r"[ \t]*+[0-9]++: ?|\[\w++\]:|")
_KEY = re.compile(r"([ \t]*+)([A-Za-z_][\w.]*+):(?:[ \t]++(.*))?")
_NULLS = ("null", "None", "~", "[]", "{}")


def read(text: str, path: StrPath) -> TrainingLog:
    values = dict(_configuration(text))
    log = TrainingLog(
        path,
        Source,
        no_job="" if values else "it does not hold the configuration, which the first rank prints",
        no_steps="line with `train_step_time` or `train_step_timing`",
        steps=_mlperf_steps(text) or list(_steps(text)),
    )
    log.keep_steady()
    if peak := last(rf'"max_memory_usage":[ \t]*+{NUMBER}', text):
        log.memory = [PeakMemory(other_gb=float(peak[1]))]
    if values:
        if vocabulary := last(rf"original vocab_size:[ \t]*+{COUNT}", text):
            values["model.override_vocab_size"] = vocabulary[1]
        if any(k.endswith("overlap_param_gather") and v == "true" for k, v in values.items()):
            values["model.use_distributed_optimizer"] = "true"  # Only it gathers weights.
        log.source = partial(nemo_source, values, path)
    return log


def _mlperf_steps(text: str) -> list[Step]:
    """Lines with a throughput are means over many steps, used if there are no others."""
    single, means = list[Step](), list[Step]()
    for found in all_lines(_MLPERF_TIME, text):
        line = "".join(around(found))
        number = re.search(rf'"(?:step|samples_count)":[ \t]*+{NUMBER}', line)
        step = Step(float(number[1]) if number else None, float(found[1] or 0))
        (means if '"throughput"' in line else single).append(step)
    return single or means


def _steps(text: str) -> Iterator[Step]:
    for found in all_lines(_TIME, text):
        line = " ".join(around(found))
        number = re.search(rf"global_step[=:][ \t]*+{NUMBER}", line)
        batch = re.search(rf"global_batch_size:[ \t]*+{COUNT}[ \t]*+\|", line)
        yield Step(float(number[1]) if number else None, float(found[1]), batch and int(batch[1]))


def _configuration(text: str) -> Iterator[tuple[str, str]]:
    """By dotted keys. It is read line by line, since a log that was cut down is no longer YAML."""
    sections: list[tuple[int, str]] = []
    for line in _configuration_lines(text):
        if found := _KEY.fullmatch(line.rstrip()):
            depth, value = len(found[1].expandtabs(2)), (found[3] or "").strip("'\"")
            sections = [each for each in sections if each[0] < depth]
            if not found[3]:
                sections.append((depth, found[2]))
            elif value and value not in _NULLS:
                yield ".".join([*(name for _, name in sections), found[2]]), value


def _configuration_lines(text: str) -> list[str]:
    """One rank's run of such lines, without its prefix."""
    anchor = last(r"tensor_model_parallel_size:[ \t]++[0-9]", text)
    if anchor is None:
        return []
    start = text.rfind("\n", 0, anchor.start()) + 1

    def split(line: str) -> tuple[str, str]:
        prefix = _RANK.match(line)
        assert prefix is not None
        return prefix[0].strip(), line[prefix.end() :]

    def run(lines: list[str]) -> list[str]:
        own = (rest for prefix, rest in map(split, lines) if prefix == rank and rest.strip())
        return [*takewhile(lambda x: _KEY.fullmatch(x.rstrip()) or x.startswith(("  ", "- ")), own)]

    after = text[start : start + _MOST_CHARACTERS].split("\n")
    rank = split(after[0])[0]
    before = text[max(start - _MOST_CHARACTERS, 0) : start].split("\n")
    return run(before[::-1])[::-1] + run(after)
