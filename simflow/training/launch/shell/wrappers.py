"""Commands that start another shell: `bash -c`, ssh, containers and Slurm's `sbatch`."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

_SHELL = re.compile(r"(ba|z|da)?sh|su|runuser")
# For each remote shell: its options that take a value, and how many hosts follow the options.
_REMOTE = {
    "ssh": ("bcDEeFIiJLlmOopQRSWw", 1),
    "pdsh": ("wxRlftug", 0),
    "clush": ("wxglfotu", 0),
    "pssh": ("hHlptoexXO", 0),
    "parallel-ssh": ("hHlptoexXO", 0),
    "ds_ssh": ("f", 0),
}
_MOST_WRAPPER_WORDS = 1000
_ALLOCATORS = ("sbatch", "salloc")
_DIRECTIVE = re.compile(r"^[ \t]*+#SBATCH[ \t]+([^#\n]*)", re.MULTILINE)
_SHORT = {"-N": "--nodes", "-n": "--ntasks", "-np": "--ntasks", "-G": "--gpus"}
_PASSED = re.compile(r"(?:--(?:env|export)=|(?:SINGULARITY|APPTAINER)ENV_)?(\w+[=,].*)", re.DOTALL)


class Commands(Enum):
    """Where a shell finds its commands."""

    TEXT = auto()
    FILE = auto()
    INPUT = auto()


class InnerShell(NamedTuple):
    source: Commands
    wrapper: list[str]
    """The words that start the shell."""
    name: str
    """The text, or the file's name."""
    arguments: list[str]


def tool(word: str) -> str:
    return word.rpartition("/")[2]


def is_script(name: str) -> bool:
    return name.endswith((".sh", ".bash", ".slurm", ".sbatch", ".sub"))


def inner_shells(words: list[str]) -> Iterator[InnerShell]:
    """Each shell that the command may start before any Python program, from the left."""
    seen: set[str] = set()
    for index, word in enumerate(words[:_MOST_WRAPPER_WORDS]):
        before, after = words[:index], words[index + 1 :]
        if word.endswith(".py") and len(word.split()) == 1:
            return
        previous = words[index - 1] if index else ""
        is_named = is_script(word) and (index or "/" in word)
        if word.startswith("--wrap="):
            yield InnerShell(Commands.TEXT, before + after, word.removeprefix("--wrap="), [])
        elif previous == "--wrap" or ("tmux" in seen and " " in word):
            yield InnerShell(Commands.TEXT, words[: index - 1] + after, word, [])
        elif "sh" in seen and re.fullmatch(r"-[a-z]*c[a-z]*|--command", previous):
            yield InnerShell(Commands.TEXT, before, word, after[1:])
        elif tool(word) in _REMOTE and (command := _remote_command(tool(word), after)):
            yield InnerShell(Commands.TEXT, before, command, [])
        elif not word.startswith("-") and (is_named or _SHELL.fullmatch(tool(previous))):
            yield InnerShell(Commands.FILE, before, word, after)
        if tool(word).startswith("python"):
            seen.discard("sh")
        seen.add("sh" if _SHELL.fullmatch(tool(word)) else tool(word))
    if seen & {"sh", "sbatch", *_REMOTE}:
        start = words.index("-s") if "-s" in words and "sh" in seen else len(words)
        arguments = [word for word in words[start + 1 :] if word != "--"]
        yield InnerShell(Commands.INPUT, words[:start], "", arguments)
    if seen & {"sh", "sbatch"} and not is_script(words[-1]):  # Such as `sbatch $(mktemp)`.
        yield InnerShell(Commands.FILE, words[:-1], words[-1], [])


def _remote_command(name: str, words: list[str]) -> str:
    """The remote shell gets all the words as one text."""
    valued, hosts = _REMOTE[name]
    index = 0
    while index < len(words) and (words[index].startswith("-") or hosts):
        is_option = words[index].startswith("-")
        hosts -= not is_option
        index += 2 if is_option and len(words[index]) == 2 and words[index][1] in valued else 1
    return " ".join(words[index:])


def passed_variables(wrapper: list[str]) -> dict[str, str]:
    """Those of `env A=1`, `docker run -e A=1`, `srun --export=ALL,A=1` and the like."""
    found = filter(None, map(_PASSED.fullmatch, wrapper))
    pairs = (pair for each in found for pair in re.split(r",(?=[A-Za-z_]\w*=)", each[1]))
    return dict(pair.split("=", 1) for pair in pairs if re.match(r"\w+=", pair))


def long_options(words: list[str]) -> list[str]:
    """With Slurm's and MPI's short options spelt out."""
    spelt: list[str] = []
    for word in words:
        joined = re.fullmatch(r"(-[NnG])(\d+)", word)
        spelt += [_SHORT[joined[1]], joined[2]] if joined else [_SHORT.get(word, word)]
    return spelt


def allocates(wrapper: list[str]) -> bool:
    return any(tool(word) in _ALLOCATORS for word in wrapper)


def slurm_options(text: str, wrapper: list[str]) -> list[str]:
    """A job's `#SBATCH` lines, and then the options of `sbatch`, which override them."""
    return long_options(" ".join(_DIRECTIVE.findall(text)).split() + wrapper[1:])


def slurm_variables(options: list[str]) -> dict[str, str]:
    """What Slurm would export to a job with these options."""
    values = dict(re.findall(r"--([\w-]++)[= ](?!-)(\S+)", " ".join(options)))
    per_node = (values.get("gpus-per-node") or values.get("gres", "")).rpartition(":")[2]
    nodes, tasks = values.get("nodes", "1" if values else ""), values.get("ntasks-per-node", "")
    total = str(int(nodes) * int(tasks)) if is_count(nodes) and is_count(tasks) else ""
    variables = {
        "SLURM_JOB_ID": "1" if values else "",  # A script that submits itself looks for one.
        "SLURM_NNODES": nodes,
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_GPUS_ON_NODE": per_node,
        "SLURM_GPUS_PER_NODE": per_node,
        "SLURM_NTASKS_PER_NODE": tasks,
        "SLURM_NTASKS": values.get("ntasks", total),
        "SLURM_GPUS": values.get("gpus", "").rpartition(":")[2],
    }
    return {name: value for name, value in variables.items() if is_count(value) or "\0" in value}


def is_count(text: str) -> bool:
    return re.fullmatch(r"[0-9]{1,9}", text) is not None
