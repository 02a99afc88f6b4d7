"""What must be equal for two installs of simflow to give equal results."""

from functools import cache
from hashlib import sha256
from pathlib import Path

import simflow_native
from simflow.version import __version__

_PACKAGES = Path(__file__).parents[2], Path(simflow_native.__file__).parent


def digest(*parts: object) -> str:
    hashed = sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode(errors="backslashreplace")
        hashed.update(b"%d:%b" % (len(data), data))
    return hashed.hexdigest()[:32]


@cache
def own_identity() -> str:
    """The version, and a hash of the source and the data files, whatever their line endings."""
    files = (
        (file.relative_to(package).as_posix(), file)
        for package in _PACKAGES
        for pattern in ("**/*.py", "**/data/*.*")
        for file in package.glob(pattern)
    )
    code = digest(*(file.read_bytes().replace(b"\r", b"") for _, file in sorted(files)))
    return f"simflow {__version__} with code {code[:12]}"
