"""What starts the ranks: torchrun, deepspeed, accelerate, Slurm or MPI."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from simflow.training.launch.flags import Flag, Flags, parse_flags
from simflow.training.launch.shell.script import Command
from simflow.training.launch.unknown import first_mark, is_known, unknown

_DIRECTIVE = re.compile(r"^#SBATCH[ \t]+([^#\n]*)", re.MULTILINE)
_SHORT = {"-N": "--nodes", "-n": "--ntasks", "-np": "--ntasks", "-G": "--gpus"}
_SPAWNERS = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "deepspeed": "deepspeed",
    "accelerate": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "llamafactory-cli": "llamafactory",
}
_ENTRY = re.compile(r".*\.py|llamafactory-cli")
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Ranks:
    gpus: int | None = None
    per_server: int | None = None


def entry_index(words: list[str]) -> int | None:
    """Where the program stands: its launchers are before it and its own arguments after."""
    for index, word in enumerate(words):
        is_module = index > 0 and words[index - 1] in ("-m", "--module") and word not in _SPAWNERS
        if is_module or _ENTRY.fullmatch(word.rpartition("/")[2]):
            return index
    return None


def slurm_flags(text: str) -> dict[str, Flag]:
    return parse_flags(_long(" ".join(_DIRECTIVE.findall(text)).split()))


def slurm_variables(directives: Mapping[str, Flag]) -> dict[str, str]:
    """What Slurm would export for the script's `#SBATCH` lines."""
    values = {name: flag.values[0] for name, flag in directives.items() if flag.values}
    per_node = (values.get("gpus-per-node") or values.get("gres", "")).rpartition(":")[2]
    nodes, tasks = values.get("nodes", "1" if values else ""), values.get("ntasks-per-node", "")
    total = str(int(nodes) * int(tasks)) if _is_count(nodes) and _is_count(tasks) else ""
    variables = {
        "SLURM_NNODES": nodes,
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_GPUS_ON_NODE": per_node,
        "SLURM_GPUS_PER_NODE": per_node,
        "SLURM_NTASKS_PER_NODE": tasks,
        "SLURM_NTASKS": values.get("ntasks", total),
        "SLURM_GPUS": values.get("gpus", "").rpartition(":")[2],
    }
    return {name: value for name, value in variables.items() if _is_count(value)}


def count_ranks(command: Command, slurm: Mapping[str, Flag], given: Mapping[str, object]) -> Ranks:
    """A count that is not known is an error, unless the user gave the job's size."""
    words = command.words[: (entry_index(command.words) or 0) + 1]
    names = [word.rpartition("/")[2] for word in words]
    spawner = next((_SPAWNERS[name] for name in names if name in _SPAWNERS), None)
    by_name = {
        name: replace(flag, path=command.path, line=command.line)
        for name, flag in (dict(slurm) | parse_flags(_long(words))).items()
    }
    visible = next((command.environment[key] for key in _VISIBLE if key in command.environment), "")
    devices = len(visible.split(",")) if visible and is_known(visible) else None
    for name, key in (("nnodes", "NNODES"), ("nproc-per-node", "NPROC_PER_NODE")):
        if spawner == "llamafactory" and key in command.environment:
            by_name[name] = Flag(key, [command.environment[key]], command.path, command.line)
    _simplify(by_name, devices, command)
    flags = Flags(by_name, {"gpus": True} if {"gpus", "dp"} & given.keys() else {})

    def count(*spellings: str) -> int | None:
        return flags.count(*spellings, option="gpus")

    nodes_flags = ("nnodes", "num-nodes", "num-machines", "nodes")
    nodes = count(*nodes_flags) if flags.find(*nodes_flags) else 1
    total = None
    if spawner == "torchrun":
        has_count = "nproc-per-node" in flags
        per_server = count("nproc-per-node") if has_count else 1
        nodes = nodes if "nnodes" in flags else 1
    elif spawner is not None:
        total = count("num-processes")
        per_server = count("nproc-per-node", "num-gpus", "include", "gpus-per-node", "gres")
        per_server = per_server or devices
        if "hostfile" in flags and not flags.find(*nodes_flags):
            nodes = None
    elif {"srun", "mpirun", "mpiexec"} & set(names):
        total = count("ntasks", "np")
        per_server = count("ntasks-per-node", "npernode") or count("gpus-per-node", "gres")
    else:
        return Ranks()
    total = total or (nodes * per_server if nodes and per_server else None)
    if total and nodes and nodes > 1 and total % nodes == 0:
        per_server = total // nodes
    # A run on part of one server says nothing about the server's size.
    return Ranks(total, per_server if total and per_server and total > per_server else None)


def _simplify(by_name: dict[str, Flag], devices: int | None, command: Command) -> None:
    """Turn each way to write a count into a number."""
    for name, flag in list(by_name.items()):
        value = flag.values[0] if flag.values else ""
        if not value or first_mark(value):
            continue
        if name in ("nnodes", "gres", "gpus-per-node", "nodes"):
            value = re.split(r"[:-]", value)[-1]
            if name == "gres" and not _is_count(value):
                del by_name[name]
                continue
        elif name == "include":
            hosts = value.split("@")
            if ":" not in hosts[0]:
                del by_name[name]
                by_name.setdefault("num-nodes", replace(flag, values=[str(len(hosts))]))
                continue
            value = str(len(hosts[0].split(",")))
            by_name.setdefault("num-nodes", replace(flag, values=[str(len(hosts))]))
        elif name == "nproc-per-node" and value in ("gpu", "auto"):
            cause = "the GPUs of the machine that runs the script"
            value = str(devices) if devices else unknown(cause, command.path, command.line)
        by_name[name] = replace(flag, values=[value])


def _long(words: list[str]) -> list[str]:
    spelt: list[str] = []
    for word in words:
        joined = re.fullmatch(r"(-[NnG])(\d+)", word)
        spelt += [_SHORT[joined[1]], joined[2]] if joined else [_SHORT.get(word, word)]
    return spelt


def _is_count(text: str) -> bool:
    return re.fullmatch(r"[0-9]{1,9}", text) is not None
