"""The configuration files and overrides of a job, given alone or named by a script."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from simflow.errors import InputError, quoted
from simflow.files import StrPath, read_text
from simflow.notes import Note, NoteKind
from simflow.training.launch.deepspeed import read_deepspeed
from simflow.training.launch.flags import MEGATRON, TRAINER, Draft, Flag, parse_flags
from simflow.training.launch.frameworks import derived
from simflow.training.launch.frameworks.keys import (
    MAX_FILE_MIB,
    Keys,
    flattened,
    key_name,
    override_keys,
    read_keys,
    yaml_keys,
)
from simflow.training.launch.frameworks.tables import (
    KeyReader,
    framework_named,
    framework_of,
    not_read,
)
from simflow.training.launch.hf_config import config_options
from simflow.training.launch.launch_command import Launch, find_launch, variables_of, words_of
from simflow.training.launch.request import Env, Words
from simflow.training.launch.shell.interpreter import Command
from simflow.training.launch.shell.state import known_part, require_known

_SUFFIXES = (".yaml", ".yml", ".toml")
_KEY_LINE = re.compile(r"""\s*+(?:["']?[A-Za-z_-][\w.-]*+["']?(?::(?:\s|$)| +=)|- |\[[\w.]++\]$)""")
_NAME_THE_FILES = (
    "config config_file config_path config_name config_dir conf_dir job.config_file".split()  # noqa: SIM905
)
_ACCELERATE = ("accelerate", "accelerate-launch", "accelerate.commands.launch")
_SHORT = {"-c": "--config", "-cp": "--config-path", "-cn": "--config-name", "-d": "--conf-dir"}
_DEEPSPEED_SECTIONS = ("zero_optimization.", "fp16.", "bf16.", "communication_data_type")


@dataclass
class Source:
    """What `--from` names. A script with flags alone has no readings."""

    launch: Launch = field(default_factory=Launch)
    readings: list[KeyReader] = field(default_factory=list)
    reader: str | None = None
    """Whose defaults hold: `megatron`, `trainer`, or else the tables'. None asks the flags."""

    def read(self, draft: Draft) -> dict[str, Flag]:
        """States what the keys say, and gives those that are flags for another reader."""
        flags: dict[str, Flag] = {}
        for reading in self.readings:
            reading.read_keys(draft)
            _read_model(reading, draft)
            reading.read_conditional_keys()
            if reading.terms.get("holds_deepspeed"):
                inline = {k: v for x in _DEEPSPEED_SECTIONS for k, v in reading.section(x).items()}
                if inline:
                    read_deepspeed(draft, derived.as_section(inline))
            variables = reading.section("env_vars.")
            own = reading.read_the_rest()
            reading.require_known()
            derived.yield_to_model(reading, draft, own)
            flags |= own
            if command := self.launch.command:
                for name, key in variables.items():
                    name = name.removeprefix("env_vars.").upper()
                    command.environment.setdefault(name, ",".join(key.values))
        file = flags.get("deepspeed")
        if file and file.values and (found := derived.find_near(file.values[0], file.path)):
            flags["deepspeed"] = replace(file, values=[str(found.absolute())])
        return flags

    def derive(self, draft: Draft) -> None:
        for reading in reversed(self.readings):
            derived.derive(reading, draft)
        if self.reader is not None and not draft.request.gpus:
            text = f"{self.launch.inputs[0]}: it does not say how many GPUs the job has"
            draft.request.warnings.append(Note(text, NoteKind.UNCOUNTED))


def _read_model(reading: KeyReader, draft: Draft) -> None:
    """Automodel builds one from a name, or from a class of Hugging Face's and its arguments."""
    kind = reading.terms.get("family")
    if "flavor" in reading.terms or "model" in reading.terms or kind is None:
        derived.find_named_model(reading, draft)
        return
    config = derived.as_section(reading.section("model.config."), "model.config.")
    if "model" not in draft.given:
        family = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.rpartition(".")[2])
        config.values.setdefault("model_type", family.lower().removesuffix("_config"))
        shape = config_options(config)
        draft.state(**shape.options)
        draft.request.not_modelled += shape.not_modelled
        draft.request.warnings += shape.warnings


def find_source(path: StrPath, script_args: Words | None, env: Env | None) -> Source:
    if Path(path).suffix.lower() == ".py":
        raise not_read({}, path, "a Python program")
    if not _is_configuration(path):
        return _script_source(find_launch(path, script_args, env))
    files: list[str] = []
    keys = read_keys(path, files)
    if (framework := framework_of(keys)) is None:
        raise not_read(keys, path)
    words, variables = words_of(script_args or (), "--script-args"), variables_of(env or ())
    if words and not words[0].startswith(("--", "~")) and "=" not in words[0]:
        cause = f"--script-args starts with {quoted(words[0])}, which overrides no key"
        raise InputError(cause, "Write it like model.num_layers=8, or --training.seq_len 4096")
    reading = KeyReader(framework, [keys, override_keys(words, None, None)], variables)
    launch = Launch(command=Command(["python"], dict(variables), path, 1), inputs=files)
    return Source(launch, [reading], framework.reader)


def nemo_source(values: Mapping[str, Any], path: StrPath) -> Source:
    """From the configuration that NeMo prints in a log, with or without its sections."""
    keys = {key_name(key.written): key for key in flattened(values, path)}
    return Source(Launch(inputs=[str(path)]), [KeyReader(framework_named("nemo"), [keys], {})], "")


def _is_configuration(path: StrPath) -> bool:
    """By its suffix, or else by most of its lines. A pipe can be read only once."""
    suffix = Path(path).suffix.lower()
    if suffix in (*_SUFFIXES, ".json", ".sh") or not os.path.isfile(path):  # noqa: PTH113
        return suffix in (*_SUFFIXES, ".json")
    text = read_text(path, MAX_FILE_MIB)
    lines = [line for line in map(str.strip, text.split("\n")) if line[:1] not in "#{}"]
    return not text.startswith("#!") and 2 * sum(map(bool, map(_KEY_LINE.match, lines))) > len(
        lines
    )


def _script_source(launch: Launch) -> Source:
    command, source = launch.command, Source(launch)
    assert command is not None
    before = command.words[: -len(launch.arguments) - 1]
    starts = [i for i, word in enumerate(before) if word.rpartition("/")[2] in _ACCELERATE]
    if starts:
        source.readings.append(_accelerate(launch, command, before[starts[0] :]))
    words = [_SHORT.get(word, word) for word in launch.arguments]
    is_titan = "torchtitan" in launch.program or any(
        word.startswith(("--job.config", "--model.flavor")) for word in words
    )
    has_flags = not is_titan and bool(launch.flags.keys() & (MEGATRON | TRAINER) - {"config-name"})
    others = [word for word in words if not word.lower().endswith(_SUFFIXES) or "=" in word]
    overrides = override_keys(others, command.path, command.line)
    naming = {name: overrides.pop(name) for name in _NAME_THE_FILES if name in overrides}
    if is_titan and "module" in overrides:
        raise not_read({}, command.path, "a torchtitan job whose configuration is in Python")
    names = _file_names(words, naming, launch.program)
    if is_titan and not names and "CONFIG_FILE" in command.environment:
        names = [command.environment["CONFIG_FILE"]]
    if has_flags and not (names and launch.program.endswith(("llamafactory-cli", "src/train.py"))):
        return source  # A flag that names a file is then reported as not modelled.
    layers = []
    for name in names:
        if (keys := _named_keys(name, launch, command)) is None:
            require_known(name.rpartition("/")[2], "the configuration's name")
            cause = f"the configuration {known_part(name, '...')[-100:]!r} was not found"
            raise InputError(cause, "Put it beside the script", command.path, command.line)
        layers.append(keys)
    merged = {name: key for keys in (*layers, overrides) for name, key in keys.items()}
    framework = framework_named("torchtitan") if is_titan else framework_of(merged)
    if framework is None:
        raise not_read(merged, launch.inputs[-1] if names else command.path)
    if not names and not is_titan:
        launch.warnings.append(f"The script names no file, so {framework.name}'s defaults hold.")
    source.readings.append(KeyReader(framework, [*layers, overrides], command.environment))
    return Source(replace(launch, flags={}), source.readings, framework.reader)


def _file_names(words: list[str], naming: Keys, program: str) -> list[str]:
    names = [word.rpartition("=")[2] for word in words if word.startswith("-") or "=" not in word]
    names = [name for name in names if name.lower().endswith(_SUFFIXES)]
    folder = next((naming[x].values[0] for x in naming if x.endswith(("path", "dir"))), "")
    if not names and "config_name" in naming:
        names = [f"{naming['config_name'].values[0]}.yaml"]
    elif not names:  # A name that only a run would give.
        names = [key.values[0] for key in naming.values() if key.values[0] not in (folder, "true")]
    if "config_name" in naming and not folder.lower().endswith(_SUFFIXES):
        folder = str(Path(program).parent / (folder or "conf"))  # Hydra's is from the program.
    is_folder = folder and folder != "true" and not folder.lower().endswith(_SUFFIXES)
    return [f"{folder}/{name}" if is_folder else name for name in names]


def _named_keys(name: str, launch: Launch, command: Command) -> Keys | None:
    written = launch.written.get(os.path.normpath(name))
    if written and not name.lower().endswith(".toml"):
        return yaml_keys(known_part(written.text, "???"), written.path, written.line)
    path = derived.find_near(name, launch.inputs[0])
    if path is None:
        return None
    if not str(path).endswith(os.path.normpath(known_part(name)).lstrip("./")):
        launch.warnings.append(f"{known_part(name, '...')[-100:]!r} is taken to be {str(path)!r}.")
    files: list[str] = []
    keys = read_keys(path, files)
    launch.inputs += files
    return keys


def _accelerate(launch: Launch, command: Command, words: list[str]) -> KeyReader:
    """`accelerate launch` has a flag for each key of its file."""
    flags = parse_flags(words)
    file, keys = flags.pop("config-file", None), None
    if file and file.values and (keys := _named_keys(file.values[0], launch, command)) is None:
        name = known_part(file.values[0], "...")[-100:]
        launch.warnings.append(f"accelerate's file {name!r} was not found, so it is not read.")
    overrides = {
        key_name(name): Flag(flag.written, flag.values[:1] or ["true"], command.path, command.line)
        for name, flag in flags.items()
    }
    return KeyReader(framework_named("accelerate"), [keys or {}, overrides], command.environment)
