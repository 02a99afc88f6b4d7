"""Each framework's table of keys, and the engine that reads keys through one.

A table in `data/` holds:

- `marks`: sets of keys. A file with every key of one set is this framework's.
- `aliases`: starts of keys that are replaced, in turn, before anything else.
- `assumed`: options that the framework always runs with.
- `keys`: for the spellings of a key, the names that take its value. Or a table by value, whose
  first matching pattern gives such names, or a table of names and their values. A name is an
  option, a term of `derived.py`, `not_modelled` or `refused`.
- `when.CONDITION`: more keys, read only if each word holds of what was read before: `pp` (on, or
  above 1), `!pp`, `precision=fp8`, or `peft.*?` (there is such a key). Else they have no effect.
- `defaults`: the values of absent keys, by their first spelling.
- `no_effect`: patterns of keys that are passed over.
- `reader`, `handed`: whose flags the other keys that match `handed` are, and in `options` the
  options that make such a flag's value needless. Any key that is left is not modelled.
"""

import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import translate
from functools import cache
from importlib import resources
from typing import Any

from simflow.errors import InputError, quoted
from simflow.files import StrPath
from simflow.names import flag
from simflow.training.job import checked_options
from simflow.training.launch.flags import MEGATRON, TRAINER, Draft, Flag
from simflow.training.launch.frameworks.keys import Interpolation, Keys
from simflow.training.launch.shell.state import first_mark, known_part, origin
from simflow.training.options import JOB_OPTIONS

_TABLES = (
    "megatron",
    "torchtitan",
    "nemo",
    "automodel",
    "neox",
    "nanotron",
    "foundry",
    "llamafactory",
    "accelerate",
)
_TEXT_TERMS = ("model", "family", "flavor", "tokenizer", "rounding")
_GIVEN_AS = {
    "gpus": "gpus nodes per_server replicas shards benchmark_nodes",
    "dp": "gpus nodes replicas shards",
    "model": "model family flavor",
    "vocab": "tokenizer",
    "vpp": "stage_layers",
    "micro_batch": "clips_micro_batch",
}
"""The terms that each option makes needless."""
_SPELLINGS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_OFF = ("false", "none", "0")
_NAMES_A_FILE = re.compile(r"path|model$|file|dir|config|deepspeed")
_MOST_SHOWN = 12


@dataclass(frozen=True)
class Framework:
    name: str
    marks: list[str]
    aliases: dict[str, str] = field(default_factory=dict)
    assumed: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)
    when: dict[str, dict[str, Any]] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    no_effect: str = ""
    reader: str = ""
    handed: str = ""
    options: dict[str, str] = field(default_factory=dict)
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By a pattern of `family flavor`, the catalogue's `model` and the options that differ."""

    def renamed(self, name: str) -> str:
        for old, new in self.aliases.items():
            name = new + name.removeprefix(old) if name.startswith(old) else name
        return name


@cache
def table(name: str) -> dict[str, Any]:
    file = resources.files(__package__).joinpath(f"data/{name}.toml")
    return tomllib.loads(file.read_text(encoding="utf-8"))


def framework_named(name: str) -> Framework:
    return Framework(**table(name))


def framework_of(keys: Keys) -> Framework | None:
    others = table("others")["formats"]
    if any(_is_marked(keys, marks) for marks in others.values()):
        return None
    return next((x for x in map(framework_named, _TABLES) if _is_marked(keys, x.marks)), None)


def not_read(keys: Keys, path: StrPath, kind: str = "") -> InputError:
    others = table("others")["formats"]
    kind = kind or next((name for name in others if _is_marked(keys, others[name])), "")
    cause = "its keys are of no known framework" if keys else "it holds no keys"
    cause = f"this is {kind}, which is not read" if kind else cause
    *names, last = (table(name)["name"] for name in _TABLES)
    return InputError(
        cause,
        f"--from reads launch scripts, logs, and the YAML or TOML of {', '.join(names)} and "
        f"{last}. Otherwise give the job as options, like --model, --seq and --tp",
        path,
    )


def _is_marked(keys: Keys, marks: list[str]) -> bool:
    return any(
        all(
            any(matches(name, x.lstrip("!")) for name in keys) != (x[0] == "!")
            for x in mark.split()
        )
        for mark in marks
    )


def matches(name: str, patterns: str) -> bool:
    return _compiled(patterns).match(name) is not None


@cache
def _compiled(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns.split())) or "(?!)")


def _word(value: str) -> str:
    """One spelling for each truth value and number."""
    text = value.strip().lower()
    return _SPELLINGS.get(text, re.sub(r"(?<=[0-9])\.0*$", "", text))


class KeyReader:
    """One framework's keys on their way into a draft."""

    def __init__(
        self, framework: Framework, layers: Iterable[Keys], variables: Mapping[str, str]
    ) -> None:
        """Later `layers` override earlier ones."""
        self.framework = framework
        self.keys = {framework.renamed(k): v for keys in layers for k, v in keys.items()}
        self.terms: dict[str, Any] = {}
        """What the keys say that is not yet an option."""
        self.origins: dict[str, Flag] = {}
        """The key that set each term and option."""
        self.defaulted: set[str] = set()
        self._unknown: list[tuple[Flag, str | None]] = []
        self._used: set[str] = set()
        self.resolved = Interpolation(lambda k: self.keys.get(framework.renamed(k)), variables)

    def read_keys(self, draft: Draft) -> None:
        self._draft = draft
        draft.assume(**checked_options(self.framework.assumed))
        self._read_group(self.framework.keys, is_active=True)

    def read_conditional_keys(self) -> None:
        for condition, rules in self.framework.when.items():
            self._read_group(rules, all(map(self._holds, condition.split())))

    def section(self, start: str) -> Keys:
        """Keys that code reads as a whole."""
        names = [name for name in self.keys if name.startswith(start)]
        self._used.update(names)
        return {name: self.resolved(self.keys[name]) for name in names}

    def read_the_rest(self) -> dict[str, Flag]:
        """Reports the keys that no rule took, but for those that are another reader's flags."""
        framework, flags = self.framework, {}
        absent = ("", "none") if framework.reader == "trainer" else ("", "false")
        for name, key in self.keys.items():
            if name in self._used or matches(name, framework.no_effect):
                continue
            key = replace(self.resolved(key), written=key.written.removeprefix("MODEL_ARGS."))
            word = _word(" ".join(key.values))
            if "." in name or not matches(name, framework.handed):
                if word not in ("", *_OFF):
                    self._draft.request.not_modelled.append(key.shown)
            elif word not in absent and self._is_usable(name, key):
                values = {"true": [], "false": ["false"]}.get(word, key.values)
                flags[name.replace("_", "-")] = replace(key, values=values)
        return flags

    def _is_usable(self, name: str, key: Flag) -> bool:
        dashed = name.replace("_", "-")
        is_needed = dashed in MEGATRON | TRAINER and not _NAMES_A_FILE.search(name)
        if not is_needed or not first_mark("".join(key.values)):
            return True
        options = self.framework.options.get(name, name * (name in JOB_OPTIONS)).split()
        if not self._draft.given.keys() & options and dashed not in self._draft.flags:
            self._unknown.append((key, next(iter(options), None)))
        return False

    def _holds(self, word: str) -> bool:
        if word.startswith("!"):
            return not self._holds(word[1:])
        if word.endswith("?"):
            return any(matches(name, word[:-1]) and key.values for name, key in self.keys.items())
        name, _, wanted = word.partition("=")
        value = self.terms.get(name, self._draft.value(name))
        if wanted:
            return str(value) == wanted
        return value is True or value not in (None, 0, 1)

    def _read_group(self, rules: dict[str, Any], is_active: bool) -> None:
        for spellings, rule in rules.items():
            names = spellings.split()
            if "*" in spellings:
                names = [name for name in self.keys if matches(name, spellings)]
            self._used.update(() if self.framework.reader else names)  # A reader gets every key.
            if not is_active:
                continue
            found = (self.resolved(self.keys[name]) for name in names if name in self.keys)
            if keys := [key for key in found if key.values]:
                for key in keys:
                    self._apply(key, rule, is_default=False)
            elif names and (default := self.framework.defaults.get(names[0])) is not None:
                self._apply(Flag(names[0], [str(default)]), rule, is_default=True)

    def _apply(self, key: Flag, rule: str | dict[str, Any], is_default: bool) -> None:
        text = " ".join(key.values)
        if isinstance(rule, str):
            if rule not in ("not_modelled", "refused") or _word(text) not in _OFF:
                self._set(key, dict.fromkeys(rule.split(), text), is_default)
            return
        if first_mark(text) and "refused" in rule.values() and rule.get("*") == {}:
            text = known_part(text)  # A path may tell enough without its folder.
        elif first_mark(text):
            effects = (each.split() if isinstance(each, str) else each for each in rule.values())
            self._note_unknown(key, [name for effect in effects for name in effect])
            return
        for item in re.findall(r"[^\s,\[\]'\"]+", text):
            word = _word(item)
            effect = next((rule[each] for each in rule if matches(word, each)), None)
            if effect is None and word not in _OFF:
                choices = [word for each in rule for word in each.split()]
                choices += ["false"] * (choices == ["true"])
                raise key.error(f"Write one of {', '.join(choices)}")
            values = dict.fromkeys(effect.split(), item) if isinstance(effect, str) else effect
            self._set(replace(key, values=[item]), values or {}, is_default)

    def _note_unknown(self, key: Flag, names: list[str]) -> None:
        options = [option for name in names for option in _options_for(name)]
        if not options and "not_modelled" in names:
            self._draft.request.not_modelled.append(key.shown)
        elif not self._draft.given.keys() & options:
            self._unknown.append((key, next(iter(options), None)))

    def _set(self, key: Flag, values: dict[str, Any], is_default: bool) -> None:
        draft = self._draft
        for name, value in values.items():
            if name == "refused":
                cause = f"{key.shown} is {quoted(known_part(' '.join(key.values)))}"
                fix = "If this job trains a decoder-only language model, give it as options"
                raise InputError(f"{cause}, which cannot be represented", fix, key.path, key.line)
            if name == "not_modelled":
                shown = ascii(known_part(" ".join(key.values))[:60])[1:-1]
                entry = f"{key.shown} {shown}{' (the default)' * is_default}"
                draft.request.not_modelled.append(entry)
            elif is_default and name in self.origins.keys() - self.defaulted:
                continue
            elif (value := self._checked(key, name, value)) is not None:
                self.origins[name] = key
                (self.defaulted.add if is_default else self.defaulted.discard)(name)
                if name not in JOB_OPTIONS:
                    self.terms[name] = value
                elif not is_default:
                    if name == "lora_targets":  # Each item of a list adds its own.
                        value = tuple(dict.fromkeys(draft.request.options.get(name, ()) + value))
                    draft.state(**{name: value})
                elif name in draft.request.assumed or name not in draft.request.options:
                    draft.request.options.pop(name, None)
                    draft.assume(**{name: value})

    def _checked(self, key: Flag, name: str, value: Any) -> Any:
        """None for a value that is not known, or that is bad and the user has replaced."""
        if name in _TEXT_TERMS or (name not in JOB_OPTIONS and not isinstance(value, str)):
            return value
        if first_mark(str(value)):
            return self._note_unknown(key, [name])
        try:
            if name in JOB_OPTIONS:
                return checked_options({name: value})[name]
            return _number(name, value)
        except InputError as error:
            options = _options_for(name)
            if self._draft.given.keys() & options:
                return None
            other_way = f", or give {flag(options[0])}" if options else ""
            fix = "Only a run would settle it. Write a value" if value == "auto" else error.fix
            raise key.error(f"{fix}{other_way}") from None

    def require_known(self) -> None:
        """One error for all the values that are needed and not known."""
        if not self._unknown:
            return
        keys, options = zip(*self._unknown[:_MOST_SHOWN], strict=True)
        causes = [origin(" ".join(key.values))[0] for key in keys]
        names = [key.shown for key in keys]
        cause = f"{names[0]} depends on {causes[0]}"
        if keys[1:]:
            places = (f" (line {key.line})" if key.line else "" for key in keys)
            listed = ", ".join(name + place for name, place in zip(names, places, strict=True))
            cause = f"these depend on values that are not in the file: {listed}"
        variables = {found[1]: None for x in causes if (found := re.match(r"\$(\w+)", x))}
        fix = "Give " + " ".join(f"--env {name}=..." for name in variables)
        fix = fix if variables else "Write the value there"
        if flags := [flag(option) for option in dict.fromkeys(options) if option]:
            fix += f", or give {', '.join(flags)}"
        raise InputError(cause, fix, keys[0].path, keys[0].line)


def _options_for(name: str) -> list[str]:
    if name in JOB_OPTIONS:
        return [name]
    return [option for option, terms in _GIVEN_AS.items() if name in terms.split()]


def _number(term: str, text: str) -> float:
    least = 0 if term.endswith("weight") else 1
    if term == "ffn_ratio" and re.fullmatch(r"[1-9][0-9]?\.[0-9]{1,20}", text):
        return float(text)
    if not re.fullmatch(r"[0-9]{1,9}", _word(text)) or int(_word(text)) < least:
        raise InputError("", f"Write a whole number, {least} or more")
    return int(_word(text))
