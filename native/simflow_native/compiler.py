"""Spares numba the work that kernels do not need, when it compiles them and when it loads them.

This builds on numba's internals, so `jit` uses it only with the releases that it is tested on.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _HelperLibrary(JITCodeLibrary):  # type: ignore[misc]
    """A helper as plain LLVM code, for kernels to link in. numba would optimise it and make machine
    code of it, and then do both again in its caller, and in that one's caller."""

    # With no machine code there is no place for the environment, which only Python objects need.
    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        """Once. numba's earlier round serves to remove reference counts, and kernels have none."""
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class HelperCompiler(Compiler):  # type: ignore[misc]
    library_type: type = _HelperLibrary

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = self.library_type(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        return super().define_pipelines()


class KernelCompiler(HelperCompiler):
    library_type = _KernelLibrary


class _KernelCache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Without first importing all that numba can compile, which is half of its start-up."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)
        return None


def load_directly(kernel: Any) -> None:
    kernel._cache = _KernelCache(kernel.py_func)
