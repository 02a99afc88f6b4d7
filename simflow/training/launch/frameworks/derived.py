"""The arithmetic that a table of keys cannot say: from its terms to options."""

import json
import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath
from simflow.training.job import checked_options
from simflow.training.launch.catalogue import catalogue, find_model, model_request
from simflow.training.launch.flags import SHAPE, Draft, Flag
from simflow.training.launch.frameworks.keys import Keys
from simflow.training.launch.frameworks.tables import KeyReader, matches, table
from simflow.training.launch.json_file import Section
from simflow.training.launch.megatron.kernels import offload_checkpoints
from simflow.training.launch.shell.interpreter import find_beside
from simflow.training.launch.shell.state import is_known, known_part
from simflow.training.options import MAX_LAYERS, Model, PipelineSchedule

_SHAPE_OPTIONS = {each.name for each in fields(Model)} - {"vocab_multiple"}
_USUAL_SERVER_GPUS = 8
_MODEL_FIX = "Give --model NAME, or --model config.json"


def find_near(name: str, file: StrPath | None) -> Path | None:
    """Paths are often from a repository's root, and files are often copied out of it."""
    if found := find_beside(name, file):
        return found
    parts = name.rpartition("\0")[2].strip("/").split("/")[-8:]
    folders = Path(file or "file").absolute().parents
    places = (folder.joinpath(*parts[cut:]) for cut in range(len(parts)) for folder in folders)
    return next(filter(os.path.isfile, places), None)


def as_section(keys: Keys, start: str = "") -> Section:
    """For the readers of JSON, which find a key's line by looking for it in the text."""
    values: dict[str, Any] = {}
    lines: dict[int, str] = {}
    for name, key in keys.items():
        *sections, last = name.removeprefix(start).split(".")
        inner = values
        for section in sections:
            if not isinstance(inner.get(section), dict):
                inner[section] = {}
            inner = inner[section]
        items = [_typed(value) for value in key.values]
        inner[last] = items if items[1:] else next(iter(items), None)
        lines[key.line or 1] = lines.get(key.line or 1, "") + json.dumps(last)
    text = "\n".join(lines.get(line + 1, "") for line in range(max(lines, default=0)))
    return Section(values, text, next((key.path for key in keys.values()), None))


def _typed(text: str) -> object:
    is_plain = re.fullmatch(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?", text.lower())
    return json.loads(text.lower()) if is_plain else text


def find_named_model(reading: KeyReader, draft: Draft) -> None:
    """By torchtitan's flavour, a hub's name or a folder."""
    terms, request = reading.terms, draft.request
    key = reading.origins.get("flavor") or reading.origins.get("model")
    if key is None or "model" in draft.given:
        return
    name = terms.get("model") or f"{terms.get('family', '')} {terms['flavor']}".strip()
    known: dict[str, Any] = {}
    for pattern, entry in reading.framework.models.items():
        if found := re.fullmatch(pattern, name.lower()):
            known = entry | {"model": found.expand(entry["model"])}
    if "model" in terms and (path := find_beside(name, key.path)) is not None:
        request.model = str(path.absolute())
    elif known or "model" in terms:
        last = known.get("model") or name.rstrip("/").rpartition("/")[2]
        request.model = find_model(last) if is_known(last) else None
        if request.model and not known:
            text = f"{quoted(last)} is not here, so the catalogue's {request.model} is used."
            request.warnings.append(text)
    if request.model is None:
        cause = f"the model {quoted(known_part(name, '...'))} is not here or in the catalogue"
        raise InputError(cause, _MODEL_FIX, key.path or next(iter(request.inputs), None), key.line)
    with located(key.path, key.line):
        draft.model_shape = model_request(request.model).options
    draft.assume(**checked_options(known | {"model": None}))


def yield_to_model(reading: KeyReader, draft: Draft, flags: dict[str, Flag]) -> None:
    """A named model keeps its shape against the framework's defaults, and the user's against all.

    Keys that are not a whole model only change the named one.
    """
    if not draft.model_shape:
        return
    request, dropped = draft.request, _SHAPE_OPTIONS & reading.defaulted
    is_whole = "hidden" in request.options or "hidden-size" in flags
    if "model" in draft.given and is_whole:
        request.warnings.append("--model replaces the model that the file describes.")
        dropped = _SHAPE_OPTIONS & reading.origins.keys()
        for name in SHAPE & flags.keys():
            del flags[name]
    for option in dropped:
        request.options.pop(option, None)
        request.assumed.discard(option)


def derive(reading: KeyReader, draft: Draft) -> None:
    """After every other reader has stated its options."""
    if not draft.model_shape:
        _width(reading.terms, draft)
        _vocabulary(reading, draft)
    elif "seq" in draft.model_shape.keys() - draft.request.options.keys() - draft.given.keys():
        if key := reading.origins.get("model"):  # A fine-tune, whose samples may be far shorter.
            cause = "it states no sequence length, so its data sets one"
            raise InputError(cause, "Give --seq, a batch's usual length", key.path)
        draft.assume(seq=(seq := draft.model_shape["seq"]))
        text = f"No sequence length is stated, so it is the model's usual {seq:,} (--seq)."
        draft.request.warnings.append(text)
    _gpus(reading, draft)
    _batch(reading, draft)
    if draft.value("pp", 1) > 1 and "first_weight" in reading.terms:
        _chunks(reading, draft)
    if reading.terms.get("offloads_checkpoints"):
        offload_checkpoints(draft)
    if mib := reading.terms.get("bucket_mib"):
        draft.assume(bucket=(mib << 20) // draft.value("gradient_bytes", 2))


def _width(terms: dict[str, Any], draft: Draft) -> None:
    options = draft.request.options
    if "ffn_ratio" not in terms or not draft.value("hidden"):
        return
    width = options.get("ffn") or int(terms["ffn_ratio"] * draft.value("hidden"))
    if terms.get("counts_three_matrices") or (terms.get("llama_mlp") and "ffn" not in options):
        third = (2 if terms.get("llama_mlp") else 1) * width // 3
        width = -(-third // terms["ffn_multiple"]) * terms["ffn_multiple"]
        if "ffn" not in draft.given:
            draft.request.warnings.append(
                f"GPT-NeoX narrows a gated MLP, so its width is taken to be {width} (--ffn)."
            )
    draft.state(ffn=width)


def _vocabulary(reading: KeyReader, draft: Draft) -> None:
    if "tokenizer" not in reading.terms or draft.value("vocab") or not draft.value("layers"):
        return
    name, sizes = known_part(reading.terms["tokenizer"])[-200:], table("others")["vocabularies"]
    model = next(filter(None, map(find_model, reversed(name.split("/")))), None)
    size = next((sizes[each] for each in sizes if matches(name.lower(), each)), None)
    if size := (catalogue()[model].get("vocab") if model else size):
        draft.state(vocab=size)
        text = f"The vocabulary is taken to be {size:,}, from the name {quoted(name[-40:])}."
    else:
        text = "The vocabulary is in the tokenizer's files, so GPT-2's is assumed."
    draft.request.warnings.append(f"{text} Give --vocab if it is another.")


def _ranks_of_replica(draft: Draft) -> int:
    return int(draft.value("tp", 1) * draft.value("pp", 1) * draft.value("cp", 1))


def _gpus(reading: KeyReader, draft: Draft) -> None:
    """A stated total holds over a launcher's count, and that over what the layout implies."""
    terms, request = reading.terms, draft.request
    replicas, copies = terms.get("replicas"), request.options.get("dp_replicate", 1)
    if "shards" in terms:
        replicas = terms["shards"] * copies
        if terms["shards"] == draft.value("cp", 1) == 1:  # Nothing is sharded: plain DDP.
            draft.state(zero=0, dp_overlap=True)
            request.options.pop("dp_replicate", None)
    nodes, per_server, gpus = terms.get("nodes"), terms.get("per_server"), terms.get("gpus")
    if nodes and per_server:
        gpus = gpus or nodes * per_server
    elif nodes and gpus and gpus % nodes == 0:
        per_server = gpus // nodes
    gpus = gpus or (replicas and replicas * _ranks_of_replica(draft))
    if not draft.given.keys() & {"gpus", "dp"}:
        request.gpus = terms.get("gpus") or request.gpus or gpus
        if not request.gpus and terms.get("has_usual_servers") and "benchmark_nodes" in terms:
            request.gpus = terms["benchmark_nodes"] * _USUAL_SERVER_GPUS
            text = f"The benchmark's nodes are taken to have {_USUAL_SERVER_GPUS} GPUs each"
            request.warnings.append(f"{text}, so the job has {request.gpus} (--gpus).")
        if replicas and request.gpus != replicas * _ranks_of_replica(draft):
            key = reading.origins.get("shards") or reading.origins["replicas"]
            cause = f"{key.shown} makes {replicas * _ranks_of_replica(draft)} GPUs, but "
            fix = "Make them agree, or give --gpus"
            raise InputError(f"{cause}{request.gpus} are launched", fix, key.path, key.line)
    # A run on part of one server says nothing about the server's size.
    if per_server and (draft.given.get("gpus") or request.gpus or 0) > per_server:
        request.gpus_per_server = request.gpus_per_server or per_server
    if terms.get("shards_in_server") and not draft.given.keys() & {"dp_shard", "dp_replicate"}:
        server = per_server or request.gpus_per_server or _USUAL_SERVER_GPUS
        draft.assume(dp_shard=(ranks := min(server, _replicas(draft) or server)))
        request.warnings.append(f"Hybrid sharding is taken to span {ranks} GPUs (--dp-shard).")


def _replicas(draft: Draft) -> int:
    """0 if the GPUs are not known yet."""
    gpus = draft.given.get("gpus") or draft.request.gpus or 0
    return int(draft.value("dp") or gpus // _ranks_of_replica(draft))


def _batch(reading: KeyReader, draft: Draft) -> None:
    terms, request, replicas = reading.terms, draft.request, _replicas(draft)
    if local := terms.get("local_batch"):  # A replica's sequences in one run of the pipeline.
        size = local
        if draft.value("pp", 1) > 1:
            size = local // terms["passes"] if "passes" in terms else terms.get("pass_batch", 1)
            if not size or local % size:
                raise reading.origins["local_batch"].error("Make it a multiple of the micro-batch")
            if replicas and draft.value("global_batch", 0) > local * replicas:
                request.not_modelled.append("gradient accumulation that drains the pipeline")
        is_default = "local_batch" in reading.defaulted
        (draft.assume if is_default else draft.state)(micro_batch=size)
        if "global_batch" not in request.options:
            draft.assume(micro_batches=max(local // draft.value("micro_batch"), 1))
    total = draft.value("global_batch")
    if terms.get("clips_micro_batch") and total and replicas and "micro_batch" in request.options:
        request.options["micro_batch"] = min(request.options["micro_batch"], total // replicas or 1)
    steps = request.options.get("micro_batches")
    if steps and replicas and not total and "micro_batches" not in draft.given:  # A plan needs it.
        is_default = {"micro_batch", "micro_batches"} <= request.assumed
        total = steps * replicas * draft.value("micro_batch", 1)
        (draft.assume if is_default else draft.state)(global_batch=total)
    if draft.value("global_batch"):
        request.options.pop("micro_batches", None)
        request.assumed.discard("micro_batches")


def _chunks(reading: KeyReader, draft: Draft) -> None:
    """PyTorch's pipelines count the embedding and the head as layers, and fill early chunks."""
    terms, pp, layers = reading.terms, draft.value("pp"), draft.value("layers")
    if not layers or draft.given.keys() & {"chunk_layers", "layers_per_chunk"}:
        return
    first, last = terms["first_weight"], terms.get("last_weight", 0)
    places = layers + first + last
    has_two = draft.value("schedule") in (PipelineSchedule.INTERLEAVED, PipelineSchedule.DUALPIPE_V)
    vpp = draft.given.get("vpp", 2 if has_two else 1)
    if "stage_layers" in terms and "vpp" not in draft.given:
        chunks = -(-places // terms["stage_layers"])
        if chunks % pp and terms.get("rounding") not in ("up", "down"):
            fix = f"It makes {chunks} chunks; make them a multiple of PP = {pp}, or give --vpp"
            raise reading.origins["stage_layers"].error(fix)
        vpp = max(-(-chunks // pp) if terms.get("rounding") == "up" else chunks // pp, 1)
    draft.assume(vpp=vpp)
    each, extra = divmod(places, pp * vpp)
    if max(first, last, 1) <= each and pp * vpp <= MAX_LAYERS:
        counts = [each + (chunk < extra) for chunk in range(pp * vpp)]
        draft.assume(chunk_layers=(counts[0] - first, *counts[1:-1], counts[-1] - last))
