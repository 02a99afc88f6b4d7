"""Every flag that the readers know, by its effect on a step. The lists are in flags.toml."""

import re
import tomllib
from fnmatch import translate
from importlib import resources

_TABLES = tomllib.loads(resources.files(__package__).joinpath("data/flags.toml").read_text("utf-8"))


def _names(table: str) -> frozenset[str]:
    return frozenset(" ".join(_TABLES[table].values()).split())


MINDSPEED = frozenset(_TABLES["megatron"]["mindspeed"].split())
SHAPE = frozenset(_TABLES["megatron"]["shape"].split())
MEGATRON = _names("megatron")
TRAINER = _names("trainer")
NOT_MODELLED = _names("not_modelled")
NO_EFFECT = _names("no_effect")
_FAMILIES = re.compile("|".join(translate(name) for name in sorted(NO_EFFECT) if "*" in name))


def has_no_effect(name: str) -> bool:
    if name in MEGATRON or name in TRAINER or name in NOT_MODELLED:
        return False
    return name in NO_EFFECT or _FAMILIES.match(name) is not None
