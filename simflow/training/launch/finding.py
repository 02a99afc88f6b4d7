"""The one training run that a script starts."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath
from simflow.training.launch.flags import Flag, parse_flags
from simflow.training.launch.known_flags import MEGATRON, TRAINER
from simflow.training.launch.launcher import entry_index, slurm_flags, slurm_variables
from simflow.training.launch.shell.script import Command, Script, Written
from simflow.training.launch.unknown import first_mark, known_part, origin

_OTHER_TASK = re.compile(r"convert|preprocess|eval|generat|infer|merge|export|ckpt|checkpoint")
_SET_UP = re.compile(r"activate|env|conda|bashrc|profile|module|setup", re.IGNORECASE)
_ONLY_FLAGS = re.compile(r"(?:\s*+#[^\n]*+)*+\s*+--[a-z]")
_SIZES = ("nproc-per-node", "nnodes", "num-gpus", "num-nodes", "num-processes", "nodes", "ntasks")
_SWEEP_FIX = "Keep one launch, or list the cases in a matrix for `simflow sweep`"


@dataclass
class Launch:
    flags: dict[str, Flag] = field(default_factory=dict)
    command: Command | None = None
    slurm: dict[str, Flag] = field(default_factory=dict)
    written: dict[str, Written] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find_launch(path: StrPath) -> Launch:
    finder = _Finder()
    script = Script(path, finder.see)
    text = script.read(path)
    if _ONLY_FLAGS.match(text):
        text = "python pretrain.py " + re.sub(r"(?<!\S)#.*|\\[ \t]*$", "", text, flags=re.MULTILINE)
        text = text.replace("\n", " \\\n")
    slurm = slurm_flags(text)
    for name, value in slurm_variables(slurm).items():
        script.state.set(name, value)
        script.state.exported.add(name)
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
    warnings += finder.warnings.values()
    flags = _placed(finder.command, script.texts)
    warnings += _unread(finder.command, flags)
    return Launch(flags, finder.command, slurm, script.written, list(script.texts), warnings[:20])


class _Finder:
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
        entry = entry_index(command.words)
        if entry is None:
            return
        program = command.words[entry].rpartition("/")[2]
        flags = parse_flags(command.words[entry + 1 :])
        signature = {name: flags[name].values for name in flags.keys() & (MEGATRON | TRAINER)}
        is_training = "train" in " ".join(command.words[entry : entry + 2]).rpartition("/")[2]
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


def _placed(command: Command, texts: dict[str, str]) -> dict[str, Flag]:
    """The program's flags, each with the line on which it is written."""
    places: dict[str, tuple[StrPath, int]] = {}
    for path, text in texts.items():
        for number, line in enumerate(text.split("\n"), start=1):
            for name in re.findall(r"--[\w-]+", line.partition(" #")[0] * (line[:1] != "#")):
                places[name] = path, number
    flags = parse_flags(command.words[(entry_index(command.words) or 0) + 1 :])
    for name, flag in flags.items():
        path_of_flag, number = places.get(flag.shown, (command.path, command.line))
        flags[name] = replace(flag, path=path_of_flag, line=number)
    return flags


def _unread(command: Command, flags: dict[str, Flag]) -> list[str]:
    """Warnings for arguments that are not known and stand where more flags could."""
    words = command.words[(entry_index(command.words) or 0) + 1 :][:1]
    for name, flag in flags.items():
        if not name.endswith("path"):
            words += flag.values[0 if name in MEGATRON or name in TRAINER else 1 :]
    origins = {origin(word): None for word in words if first_mark(word) == word != ""}
    return [
        f"Line {line} of {Path(path).name} passes {cause}; any flags in it are not read."
        for cause, path, line in origins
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
