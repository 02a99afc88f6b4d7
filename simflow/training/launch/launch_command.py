"""The one training run that a script starts: its flags, the files that it names, and its ranks.

The launcher may be torchrun, deepspeed, accelerate, Slurm or MPI.
"""

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from pathlib import Path

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath
from simflow.notes import Note, NoteKind
from simflow.training.launch.catalogue import find_model, model_request
from simflow.training.launch.flags import (
    MAX_ARGUMENT_CHARACTERS,
    MEGATRON,
    TRAINER,
    Draft,
    Flag,
    Flags,
    parse_flags,
)
from simflow.training.launch.json_file import Section, parse_json, read_json
from simflow.training.launch.programs import check_program
from simflow.training.launch.request import Env, Words
from simflow.training.launch.shell.interpreter import Command, Script, Written, find_beside
from simflow.training.launch.shell.state import (
    ONLY_ELSEWHERE,
    first_mark,
    first_unset,
    is_known,
    known_part,
    origin,
    require_known,
    unknown,
    without_unset,
)
from simflow.training.launch.shell.wrappers import is_count, long_options, slurm_options, tool

_OTHER_TASK = re.compile(r"convert|preprocess|eval|generat|infer|merge|export|ckpt|checkpoint")
_SET_UP = re.compile(r"activate|env|conda|bashrc|profile|module|setup", re.IGNORECASE)
_ONLY_FLAGS = re.compile(r"(?:\s*+#[^\n]*+)*+\s*+--[a-z]")
_SIZES = ("nproc-per-node", "nnodes", "num-gpus", "num-nodes", "num-processes", "nodes", "ntasks")
_SWEEP_FIX = "Keep one launch, or list the cases in a matrix for `simflow sweep`"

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
# These start the program that follows them.
_STARTERS = ("deepy.py", "deepy")
_CONFIG = re.compile(r".*\.(ya?ml|toml)|--config[-_](path|name|file|dir)(=.*)?|-c[pn]", re.DOTALL)
_OVERRIDE = re.compile(r"[+~]{0,2}[A-Za-z_][\w/@]*+(\.[\w.]++)?=")
_LAUNCHERS = (*_SPAWNERS, *_STARTERS, "composer", "srun", "mpirun", "mpiexec")
_OTHER_WRAPPERS = (
    "docker",
    "podman",
    "singularity",
    "apptainer",
    "enroot",
    "numactl",
    "nice",
    "nsys",
    "sbatch",
    "tmux",
)
_INTERPRETER = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|composer")
_READ_BY_PROGRAMS = ("NCCL_", "CUDA_", "NVTE_", "ASCEND_", "HCCL_", "PYTORCH_", "NNODES", "NPROC_")
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
_JSON_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[^\s,:{}\[\]"]++')


@dataclass
class Launch:
    flags: dict[str, Flag] = field(default_factory=dict)
    command: Command | None = None
    slurm: dict[str, Flag] = field(default_factory=dict)
    written: dict[str, Written] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    program: str = ""
    """As written: a path, a module such as `torchtitan.train`, or `llamafactory-cli`."""
    arguments: list[str] = field(default_factory=list)
    """The words after the program. Those that are not known hold marks."""


@dataclass(frozen=True)
class Ranks:
    gpus: int | None = None
    per_server: int | None = None


def find_launch(path: StrPath, script_args: Words | None = None, env: Env | None = None) -> Launch:
    """As if the script were started with those arguments and variables."""
    finder = _LaunchFinder()
    script = Script(path, finder.see)
    script.state.arguments = words_of(script_args or (), "--script-args")
    text = script.read(path)
    if _ONLY_FLAGS.match(text):
        text = "python pretrain.py " + re.sub(r"(?<!\S)#.*|\\[ \t]*$", "", text, flags=re.MULTILINE)
        text = text.replace("\n", " \\\n")
    given = variables_of(env or ())
    script.allocate(slurm_options(text, []))
    script.export(given)
    try:
        with located(path):
            script.start(text)
    except InputError:
        if finder.command is None:
            _refuse_loop(script.missing)
        raise
    if finder.command is None:
        _refuse_loop(script.missing)
        raise _no_launch(script.missing, path)
    absent = {each.words[0] for each in script.missing if not _SET_UP.search(each.words[0])}
    warnings = [f"The script calls {quoted(name)}, which is not here." for name in sorted(absent)]
    command = finder.command
    flags, slurm = _placed(command, script), parse_flags(command.slurm)
    program, *arguments = command.words[_entry_index(command.words) :]
    check_program(program, flags, command.path, command.line)
    warnings += [*finder.warnings.values(), *script.notes, *_unread(command, flags)]
    warnings += [*_comment_notes(flags), *_start_notes(script, bool(script_args), given)]
    warnings[20:] = _uncounted(command, slurm)
    flags = {name: replace(flag, values=_passed(flag.values)) for name, flag in flags.items()}
    inputs = list(script.texts)
    return Launch(flags, command, slurm, script.written, inputs, warnings, program, arguments)


def _passed(values: list[str]) -> list[str]:
    """A flag's own values: an unset variable gives no word, and a `#` is not meant as one."""
    own = list(takewhile(lambda value: not _is_comment(value), values))
    return [value for value in own if without_unset(value) or not value] or own


def _is_comment(word: str) -> bool:
    return re.fullmatch(r"#+|#+--\S*", word) is not None


def _comment_notes(flags: dict[str, Flag]) -> Iterator[str]:
    for flag in flags.values():
        if any(map(_is_comment, flag.values)):
            yield (
                f"The # after {flag.shown} is inside a string, where it starts no comment. Bash"
                " passes it on with all that follows, so Megatron would refuse to start, and a flag"
                " after `# ` is read here. Delete the text."
            )


def _start_notes(script: Script, has_arguments: bool, env: dict[str, str]) -> Iterator[str]:
    """On arguments that were needed and not given, and on what was given to no effect."""
    text = "\n".join(script.texts.values())
    if listed := _arguments_in(script.state.trail.tested):
        yield f"The script tests {listed}, taken here as empty. Give them with --script-args."
    if has_arguments and not re.search(r"\$\{?[1-9@*]|getopts|for \w+\s*(;|do)", text):
        yield "--script-args has no effect: the script reads no arguments."
    for name, value in env.items():
        if value not in (script.state.value(name) or ""):
            yield f"The script changes {name} after --env sets it."
        elif name not in text and not name.startswith(_READ_BY_PROGRAMS):
            yield f"The script does not name {name}, which --env sets."


def _uncounted(command: Command, slurm: Mapping[str, Flag]) -> list[str]:
    """An error, unless an option, a fabric or a configuration file gives the count."""
    launcher = next(filter(_LAUNCHERS.__contains__, map(tool, _launcher_words(command))), None)
    if launcher is None or count_ranks(command, slurm, {"gpus": True}).gpus:
        return []
    text = (
        f"{Path(command.path).name}, line {command.line}: the script does not say how many GPUs"
        f" {launcher} starts"
    )
    return [Note(text, NoteKind.UNCOUNTED)]


def _launcher_words(command: Command) -> list[str]:
    """Up to the program, without the options of other wrappers, such as `numactl -N 0`."""
    words, is_kept = [], True
    for word in command.words[: (_entry_index(command.words) or 0) + 1]:
        is_kept = tool(word) in _LAUNCHERS or (is_kept and tool(word) not in _OTHER_WRAPPERS)
        words += [word] * is_kept
    return words


def words_of(given: Words, option: str) -> list[str]:
    is_text = isinstance(given, str) or not isinstance(given, Iterable)
    words = [str(given)] if is_text else [str(word) for word in given]
    if sum(map(len, words)) > MAX_ARGUMENT_CHARACTERS or not is_known("".join(words)):
        cause = f"{option} holds a NUL or over {MAX_ARGUMENT_CHARACTERS:,} characters"
        raise InputError(cause, "Give only what the script needs")
    try:
        return shlex.split(words[0]) if is_text else words
    except ValueError:
        raise InputError(f"a quote in {option} is never closed", "Close it") from None


def variables_of(env: Env) -> dict[str, str]:
    pairs = [f"{name}={value}" for name, value in env.items()] if isinstance(env, Mapping) else env
    words = words_of(pairs, "--env")
    for word in words:
        if not re.match(r"[A-Za-z_]\w*=", word, re.ASCII):
            raise InputError(f"--env is {quoted(word)}", "Write it like TP=4")
    return dict(word.split("=", 1) for word in words)


class _LaunchFinder:
    def __init__(self) -> None:
        self.command: Command | None = None
        self.warnings: dict[int, str] = {}
        self._signature: object = None

    def see(self, command: Command) -> None:
        if command.words[0].startswith("--"):
            self.warnings[command.line] = (
                f"Line {command.line} starts with {quoted(known_part(command.words[0]))}, which"
                " the shell takes as a new command, so its flags are not read. Look above it for"
                " a comment, an empty line or a missing backslash."
            )
        entry = _entry_index(command.words)
        if entry is None:
            return
        program = command.words[entry].rpartition("/")[2]
        flags = parse_flags(command.words[entry + 1 :])
        signature = {name: flags[name].values for name in flags.keys() & (MEGATRON | TRAINER)}
        is_training = "train" in " ".join(command.words[entry : entry + 2]).rpartition("/")[2]
        signature |= _configuration(command.words, entry)
        if not signature or (_OTHER_TASK.search(program) and not is_training):
            return
        launcher = parse_flags(command.words[:entry])
        signature |= {name: launcher[name].values[:1] for name in _SIZES if name in launcher}
        if self.command is None:
            self.command, self._signature = command, signature
        elif signature != self._signature:
            cause = "the script loops over several different training runs"
            if command.line != self.command.line:
                cause = f"this training run differs from the one on line {self.command.line}"
            raise InputError(cause, _SWEEP_FIX, command.path, command.line)


def _configuration(words: list[str], entry: int) -> dict[str, list[str]]:
    """The arguments of a training program that takes files or `key=value` in place of flags."""
    program, *arguments = map(known_part, words[entry:])
    name = program.rpartition("/")[2]
    is_training = "train" in " ".join([name, *arguments[:1]]) or "finetun" in name
    is_launched = any(word.rpartition("/")[2] in _LAUNCHERS for word in words[:entry])
    if "torchtitan" in program and is_training:
        return {"": [program, *arguments]}
    if name == "llamafactory-cli" and arguments[:1] != ["train"]:
        return {}
    named = [word for word in arguments if _CONFIG.fullmatch(word) or _OVERRIDE.match(word)]
    return {"": named} if named and (is_training or is_launched) else {}


def _entry_index(words: list[str]) -> int | None:
    """Where the program stands: its launchers are before it and its own arguments after."""
    takes_module = words[0] == "-m"  # To docker, srun and numactl, it means other things.
    for index, word in enumerate(words):
        follows_switch = index > 0 and words[index - 1] in ("-m", "--module")
        name, is_module = tool(word), takes_module and follows_switch and word not in _SPAWNERS
        takes_module |= bool(_INTERPRETER.fullmatch(name)) or not known_part(name)
        if (is_module or _ENTRY.fullmatch(name)) and name not in _STARTERS:
            return index
    return None


def _placed(command: Command, script: Script) -> dict[str, Flag]:
    """The program's flags, each with its line: the last that was reached, where several have it."""
    places: dict[str, tuple[bool, StrPath, int]] = {}
    reached = {(path, n) for path, first, last in script.followed for n in range(first, last + 1)}
    for path, text in script.texts.items():
        for number, line in enumerate(text.split("\n"), start=1):
            for name in re.findall(r"--[\w-]+", line.partition(" #")[0] * (line[:1] != "#")):
                if (path, number) in reached or not places.get(name, [False])[0]:
                    places[name] = (path, number) in reached, path, number
    flags = parse_flags(command.words[(_entry_index(command.words) or 0) + 1 :])
    for name, flag in flags.items():
        _, path_of_flag, number = places.get(flag.shown, (False, command.path, command.line))
        flags[name] = replace(flag, path=path_of_flag, line=number)
    return flags


def _unread(command: Command, flags: dict[str, Flag]) -> list[str]:
    """Warnings for arguments that are not known and stand where more flags could."""
    words = command.words[(_entry_index(command.words) or 0) + 1 :][:1]
    for name, flag in flags.items():
        if not name.endswith("path"):
            words += flag.values[0 if name in MEGATRON or name in TRAINER else 1 :]
    origins = {origin(word): None for word in words if first_mark(word) == word != ""}
    return [
        f"Line {line} of {Path(path).name} passes {cause}; any flags in it are not read."
        for cause, path, line in origins
        if not cause.endswith(ONLY_ELSEWHERE)
    ]


def _refuse_loop(missing: list[Command]) -> None:
    calls = Counter((call.words[0], call.path, call.line) for call in missing)
    for (name, path, line), count in calls.items():
        if count > 1 and not _SET_UP.search(name):
            cause = f"the script loops over several runs of {quoted(name)}"
            raise InputError(cause, _SWEEP_FIX, path, line)


def _no_launch(missing: list[Command], path: StrPath) -> InputError:
    for call in reversed(missing):
        if not _SET_UP.search(call.words[0]):
            cause = f"the script starts no training itself, and {quoted(call.words[0])} is not here"
            return InputError(cause, "Put that file beside the script", call.path, call.line)
    return InputError(
        "found no command that starts a Python program with Megatron or Trainer flags",
        "Give the script that holds the torchrun line, or its flags with --megatron-args",
        path,
    )


def count_ranks(command: Command, slurm: Mapping[str, Flag], given: Mapping[str, object]) -> Ranks:
    """A count that is not known is an error, unless the user gave the job's size."""
    try:
        return _ranks(command, slurm, given)
    except InputError as error:
        # This is read first, so it names what would be the next error too.
        listed = _arguments_in(command.words)
        if not listed or "--script-args" in (error.fix or ""):
            raise
        fix = f"{error.fix}. The launch also depends on {listed}: give them with --script-args"
        raise InputError(error.cause, fix, error.path, error.line) from None


def _arguments_in(texts: Iterable[str]) -> str:
    """The script's arguments that were not given and left a mark in the texts, like `$1, $3`."""
    causes = (origin(mark)[0] for mark in set(map(first_unset, texts)) if mark)
    numbers = {int(found[1]) for each in causes if (found := re.match(r"\$(\d+),", each))}
    return ", ".join(f"${number}" for number in sorted(numbers)[:30])


def _ranks(command: Command, slurm: Mapping[str, Flag], given: Mapping[str, object]) -> Ranks:
    words = _launcher_words(command)
    names = [word.rpartition("/")[2] for word in words]
    spawner = next((_SPAWNERS[name] for name in names if name in _SPAWNERS), None)
    by_name = {
        name: replace(flag, path=command.path, line=command.line)
        for name, flag in (dict(slurm) | parse_flags(long_options(words))).items()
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
        # Its defaults hold only if no word that is not known could be one of the two flags.
        own = words[names.index(next(name for name in names if name in _SPAWNERS)) :]
        loose = [word for before, word in pairwise(own) if not re.fullmatch("--[^=]+", before)]
        marks = "".join(word for word in loose if not known_part(word))
        per_server = count("nproc-per-node") if "nproc-per-node" in flags else None if marks else 1
        nodes = nodes if "nnodes" in flags else None if without_unset(marks) else 1
        if per_server is None and "nproc-per-node" not in flags and not flags.given:
            require_known(marks, "the number of GPUs", "gpus")
    elif spawner is not None:
        total = count("num-processes")
        per_server = count("nproc-per-node", "num-gpus", "include", "gpus-per-node", "gres")
        per_server = per_server or devices
        if "hostfile" in flags and not flags.find(*nodes_flags):
            nodes = None
    elif {"srun", "mpirun", "mpiexec"} & set(names):
        total = count("ntasks", "np")
        per_server = count("ntasks-per-node", "npernode") or count("gpus-per-node", "gres")
        if not (total or per_server):
            total = count("gpus")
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
        if name in ("nnodes", "gres", "gpus-per-node", "gpus", "nodes"):
            value = re.split(r"[:-]", value)[-1]
            if name == "gres" and not is_count(value):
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


def named_json(flag: Flag, launch: Launch, draft: Draft) -> Section | None:
    """JSON in the flag itself, in a file that the script writes, or in one that is there."""
    name = flag.values[0]
    if name.lstrip().startswith("{"):
        return _parse_marked(" ".join(flag.values), flag.path, flag.line or 1)
    if written := launch.written.get(os.path.normpath(name)):
        if first_mark(written.text) == written.text.strip():
            require_known(written.text, f"the file of {flag.shown}")
        return _parse_marked(written.text, written.path, written.line)
    path = find_beside(name, launch.inputs[0] if launch.inputs else None)
    if path is None or not path.is_file():
        return None
    draft.request.inputs.append(str(path))
    return read_json(path)


def shown_path(flag: Flag) -> str:
    """The end of a long path, which is the part that names it."""
    name = known_part(flag.values[0], "...")
    return repr(name if len(name) <= 100 else f"...{name[-100:]}")


def read_named_model(draft: Draft, launch: Launch, is_needed: bool) -> None:
    flag = draft.flags.find("config-name", "model-name-or-path")
    if flag is None:
        return
    if not flag.values:
        raise flag.error("Give it one")
    name = flag.values[0]
    path = find_beside(name, launch.inputs[0] if launch.inputs else None)
    if path is not None and ((path / "config.json").is_file() or path.is_file()):
        draft.request.model = str(path.absolute() if find_model(str(path)) else path)
    elif is_known(last := name.rstrip("/").rpartition("/")[2]) and (model := find_model(last)):
        draft.request.model = model
        draft.request.warnings.append(
            f"{quoted(last)} is not here, so the catalogue's {model} is used."
        )
    elif is_needed:
        require_known(last, flag.shown, "model")
        cause = f"found no config.json for the model {shown_path(flag)}"
        raise InputError(cause, "Give --model NAME, or --model config.json", flag.path, flag.line)
    if draft.request.model is not None:
        draft.model_shape = model_request(draft.request.model).options


def _parse_marked(text: str, path: os.PathLike[str] | str | None, line: int) -> Section:
    """Values that are not known become strings, which are an error only if they are used."""
    strings = _JSON_TOKEN.sub(
        lambda token: token[0] if is_known(token[0]) else json.dumps(token[0].strip('"')), text
    )
    return parse_json(strings, path, line)
