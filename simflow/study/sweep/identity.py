"""What must be equal for two installs of simflow to give equal results."""

from functools import cache
from hashlib import sha256
from importlib import resources

import simflow


def digest(*parts: object) -> str:
    hashed = sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode(errors="backslashreplace")
        hashed.update(b"%d:%b" % (len(data), data))
    return hashed.hexdigest()[:32]


@cache
def own_identity() -> str:
    """The version, and a hash of the built-in profile and the other constants."""
    packages = ("hardware", "training/model", "training/launch")
    folders = (resources.files(simflow) / package / "data" for package in packages)
    files = sorted((f for folder in folders for f in folder.iterdir()), key=lambda f: f.name)
    constants = digest(*(f.read_text(encoding="utf-8") for f in files if f.name.endswith(".toml")))
    return f"simflow {simflow.__version__} with built-in profile {constants[:12]}"
