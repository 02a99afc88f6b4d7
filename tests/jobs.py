"""Training jobs that are small enough to work out by hand."""

from collections import Counter

import simflow
from simflow.api.train import setting_of
from simflow.training.step import TrainingStep, chunks_on

LAYERS, HIDDEN, HEADS, SEQ, VOCAB = 8, 1024, 16, 2048, 32768
SMALL = {"layers": LAYERS, "hidden": HIDDEN, "heads": HEADS, "seq": SEQ, "vocab": VOCAB}
SMALL |= {"gpu_type": "H100"}


def trained(**options):
    return simflow.train(**SMALL | options)


def step_of(folds=True, settings=None, **options):
    setting = setting_of(None, settings, SMALL | options)
    return TrainingStep(setting.cluster, setting.job, setting.constants, folds)


def chunks_of(**options):
    setting = setting_of(None, None, {"gpu_type": "H100"} | options)
    return chunks_on(setting.cluster, setting.job, setting.constants)


def sent(result, *groups, stage=0):
    """How many of each (collective, group, bytes) a GPU of the stage has in a step."""
    counts = Counter()
    for each in result.messages:
        if each.group in groups:
            counts[str(each.collective), str(each.group), each.bytes] += each.count_per_stage[stage]
    return +counts
