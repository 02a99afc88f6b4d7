"""How kernels are compiled, and where the compiled code is kept."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numpy.typing import ArrayLike, NDArray

from simflow_native.head_start import HeadStart

Floats = NDArray[np.float64]
Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Flags = NDArray[np.bool_]
Records = NDArray[Any]
"""A structured array. Compile time grows with the number of arrays that helpers are handed, so
fields that belong together share one."""

widened = cast(Callable[[Any], int], np.int64)
"""A helper is compiled once for each type of integer that it is given; this keeps it to one."""

F = TypeVar("F", bound=Callable[..., Any])

HEAD_START = HeadStart()

_PACKAGE = Path(__file__).parent
# Kernels allocate nothing, so they can do without numba's reference counts, which otherwise cost
# more than the work of a small helper that is handed a tuple of arrays.
_KERNEL_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_HELPER_OPTIONS = _KERNEL_OPTIONS | {"no_cpython_wrapper": True}
# Another release of numba has other internals. It gives the same kernels in its own, slower way.
_TESTED_NUMBA = {(0, 68)}
_TAKES_SHORTCUTS = numba.version_info.short in _TESTED_NUMBA and not numba.config.DISABLE_JIT
if _TAKES_SHORTCUTS:
    from simflow_native import compiler

    _KERNEL_OPTIONS["pipeline_class"] = compiler.KernelCompiler
    _HELPER_OPTIONS["pipeline_class"] = compiler.HelperCompiler


def records(dtype: np.dtype[Any], count: int, **fields: ArrayLike) -> Records:
    """A structured array, zero but for `fields`."""
    array = np.zeros(count, dtype)
    for name, values in fields.items():
        array[name] = values
    return array


def lengthened(array: NDArray[Any], more: int) -> NDArray[Any]:
    """A copy with zeros at its end, which take no memory until they are written."""
    longer = np.zeros(len(array) + more, array.dtype)
    longer[: len(array)] = array
    return longer


def kernel(function: F) -> F:
    """Compile a function that Python calls, and keep the result on disk."""
    folder = _cache_folder()
    users_setting = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder or "")
    try:
        compiled = numba.njit(cache=folder is not None, nogil=True, **_KERNEL_OPTIONS)(function)
        if folder and _TAKES_SHORTCUTS:
            compiler.load_directly(compiled)
        return cast(F, compiled)
    finally:
        numba.config.CACHE_DIR = users_setting


def inlined(function: F) -> F:
    """Compile a helper into the kernels that call it."""
    return cast(F, numba.njit(forceinline=True, **_HELPER_OPTIONS)(function))


def outlined(function: F) -> F:
    """Compile a helper that is too large to repeat in each of its callers."""
    return cast(F, numba.njit(**_HELPER_OPTIONS)(function))


@cache
def _cache_folder() -> Path | None:
    # numba notices a change to a kernel's own file, but not to the helpers that it inlines from
    # another. A folder for each state of the whole package does.
    sources = b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))
    name = f"kernels-{hashlib.sha256(sources).hexdigest()[:16]}"
    for parent in _cache_parents():
        try:
            (parent / name).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=parent / name).close()
        except OSError:
            continue
        return parent / name
    return None


def _cache_parents() -> Iterator[Path]:
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR)
    yield _PACKAGE / "__pycache__"
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    if Path(user_cache).is_absolute():
        yield Path(user_cache) / "simflow"


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """When a kernel is first found not to be in the cache, explains the pause and shortens it."""

    given = False

    def on_start(self, started: Any) -> None:
        module = started.data["dispatcher"].py_func.__module__
        if self.given or not module.startswith(__package__):
            return
        self.given = True
        folder = _cache_folder()
        if folder and module != f"{__package__}.events":
            HEAD_START.begin(folder)
        kept = "later runs reuse them" if folder else "set NUMBA_CACHE_DIR to keep them"
        logging.getLogger(__package__).warning("Compiling simflow's kernels; %s.", kept)

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())
