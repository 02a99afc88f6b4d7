"""The pipeline's schedule, and the layers of its chunks, in Megatron's flags."""

import re

from simflow.errors import InputError
from simflow.training.launch.flags import Draft
from simflow.training.launch.megatron.model import HYBRID_PATTERN
from simflow.training.options import MAX_LAYERS, PipelineSchedule, SplitStrategy
from simflow.units import counted

_ENDS = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
_PLACEHOLDERS = ("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split")
_REPEATED = re.compile(r"(?:\(([^()]*+)\)|([EtmL|]))\*([0-9]{1,4})")
_LAYOUT = "pipeline-model-parallel-layout"
_COUNTS = {
    "layers_per_chunk": "num-layers-per-virtual-pipeline-stage",
    "vpp": "num-virtual-stages-per-pipeline-rank virtual-pipeline-model-parallel-size",
    "micro_batch_group": "microbatch-group-size-per-virtual-pipeline-stage",
}
_SWITCHES = {
    "nanopipe": "use-nanopipe",
    "recompute_early": "recompute-in-advance",
    "recompute_in_bubble": "recompute-in-bubble",
}


def read_pipeline(draft: Draft) -> None:
    flags = draft.flags
    draft.read(_COUNTS, _SWITCHES)
    draft.state(noop_layers=flags.counts("noop-layers") or None)
    stages = _layout_stages(draft)
    chunks = tuple(stage.count("t") for stage in stages) or _listed_chunks(draft)
    chunks = chunks or _chunks_with_short_ends(draft)
    if stages:  # Megatron requires an `m` for each layer of MTP.
        depths = "".join(stages).count("m")
        if depths or draft.model_shape.get("mtp_layers"):
            draft.assume(mtp_layers=depths)
    # A list made for the script's pipeline says nothing about another that the user asks for.
    if chunks and len(chunks) % (pp := max(draft.value("pp", 1), 1)) == 0:
        if draft.given.get("vpp", len(chunks) // pp) == len(chunks) // pp:
            draft.request.options.pop("layers_per_chunk", None)
            draft.state(chunk_layers=chunks, vpp=len(chunks) // pp)
            if "m" in "".join(stages[:-1]):
                draft.state(mtp_before_head=True)
            if "m" in "".join(stages[:-2]):
                draft.skip(_LAYOUT, with_value=True)
    elif chunks and "pp" not in draft.given:
        flag = flags.find(_LAYOUT, "num-layer-list", *HYBRID_PATTERN)
        assert flag is not None
        raise flag.error(f"List a multiple of {pp} stages, not {len(chunks)}")
    if draft.value("vpp", 1) > 1 or draft.value("layers_per_chunk"):
        draft.switch("p2p_overlap", "no-overlap-p2p-communication", to=False)
        draft.switch("p2p_overlap", "optimize-vpp-send-recv-comm")
    _read_schedule(draft)


def _read_schedule(draft: Draft) -> None:
    flags = draft.flags
    draft.state(
        schedule=flags.choice("schedules-method", {"dualpipev": PipelineSchedule.DUALPIPE_V})
    )
    splits = flags.count("pipe-sp-splits", option="sp_splits") or 1
    if splits > 1:
        draft.state(schedule=PipelineSchedule.SEQ1F1B, sp_splits=splits)
    strategies = {strategy.value: strategy for strategy in SplitStrategy}
    draft.state(split_strategy=flags.choice("pipe-sp-strategy", strategies, "split_strategy"))
    if not flags.on("enable-zero-bubble", "zero-bubble-v-schedule"):
        return
    name = "zero-bubble-max-pending-backward"
    pending = 0
    if flags.text(name, option="schedule") == "auto":
        draft.skip(name, with_value=True)
    else:
        pending = flags.count(name, option="schedule") or 0
    is_double = pending >= 2 * draft.value("pp", 1)
    draft.state(schedule=PipelineSchedule.ZB_2P if is_double else PipelineSchedule.ZB_1P)
    if flags.on("zero-bubble-v-schedule"):
        draft.skip("zero-bubble-v-schedule")
        for option in ("vpp", "layers_per_chunk", "p2p_overlap"):
            draft.request.options.pop(option, None)


def _listed_chunks(draft: Draft) -> tuple[int, ...]:
    pattern = (draft.flags.text(*HYBRID_PATTERN, option="mixers") or "").partition("/")[0]
    if "|" in pattern:
        return tuple(map(len, pattern.split("|")))
    return draft.flags.counts("num-layer-list")


def _layout_stages(draft: Draft) -> list[str]:
    """In `Et*3|(tt|)*29,m|L`, E is the embedding, t a layer, m MTP, L the loss and | a cut."""
    flag = draft.flags.find(_LAYOUT)
    if flag is None:
        return []
    text = "".join(draft.flags.words(_LAYOUT)).replace("\\", "")
    while len(text) <= 4 * MAX_LAYERS and (found := _REPEATED.search(text)):
        text = (
            text[: found.start()]
            + (found[1] or found[2] or "") * int(found[3])
            + text[found.end() :]
        )
    if len(text) > 4 * MAX_LAYERS or not re.fullmatch(r"[EtmL|]+", text):
        raise flag.error(f"Write it like 'Et*3|(tt|)*2,tL', with at most {MAX_LAYERS} layers")
    return text.split("|")


def _chunks_with_short_ends(draft: Draft) -> tuple[int, ...]:
    flags, layers, pp = draft.flags, draft.value("layers"), draft.value("pp", 1)
    first, last = (flags.count(name, option="chunk_layers", least=0) for name in _ENDS)
    embedding, loss = (int(flags.on(name)) for name in _PLACEHOLDERS)
    if not layers or not 1 < pp <= MAX_LAYERS or (first, last, embedding + loss) == (None, None, 0):
        return ()
    ends = [count for count in (first, last) if count is not None]
    rest, others = layers + embedding + loss - sum(ends), pp - len(ends)
    stages = [rest // others if others else 0] * pp
    stages[0] = stages[0] if first is None else first
    stages[-1] = stages[-1] if last is None else last
    each = draft.request.options.get("layers_per_chunk")
    vpp = draft.value("vpp") or (max(stages) // each if each else 1)
    if (
        rest < 0
        or sum(stages) != layers + embedding + loss
        or not 0 < vpp * pp <= MAX_LAYERS
        or any(count % vpp for count in stages)
        or (each and "vpp" not in draft.given and max(stages) % each)
    ):
        if {"pp", "vpp", "layers", "chunk_layers"} & draft.given.keys():
            draft.request.warnings.append("The script's split of the layers no longer fits.")
            return ()
        flag = flags.find(*_ENDS, *_PLACEHOLDERS)
        assert flag is not None
        room = f"{counted(others, 'stage')} of {counted(vpp or 1, 'chunk')} each"
        cause = f"{flag.shown} leaves {counted(rest, 'layer')} for {room}"
        raise InputError(cause, "Make the layers divide evenly", flag.path, flag.line)
    chunks = [count // vpp for count in stages] * vpp
    chunks[0] -= embedding
    chunks[-1] -= loss
    return tuple(chunks)
