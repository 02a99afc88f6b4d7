"""The configuration files and models that a launch names."""

import json
import os
import re

from simflow.errors import InputError, quoted
from simflow.training.launch.catalogue import find_model, model_request
from simflow.training.launch.flags import Draft, Flag
from simflow.training.launch.json_file import Section, parse_json, read_json
from simflow.training.launch.launch_command import Launch
from simflow.training.launch.shell.interpreter import find_beside
from simflow.training.launch.shell.unknown import first_mark, is_known, known_part, require_known

_JSON_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[^\s,:{}\[\]"]++')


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
