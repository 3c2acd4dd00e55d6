"""Compiles kernels and links them into the process. No other module touches `llvmlite.binding`."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from embedrock.backends.cpu.llvm.expr import Expr
from embedrock.backends.cpu.llvm.kernel import Kernel
from embedrock.backends.cpu.llvm.target import Target
from embedrock.backends.threads import NO_TEAM, lent_team
from embedrock.locks import Lock

CACHED_FUNCTIONS = 1024  # beyond this many, code stays loaded only while something holds its Function
_lock = Lock()
_library_numbers = itertools.count()
_is_brief = contextvars.ContextVar("is_brief", default=False)


@contextlib.contextmanager
def brief_work() -> Iterator[None]:
    """Neither optimise this thread's kernels nor start threads for them, which would take longer than they run."""
    token, team = _is_brief.set(True), lent_team.set(NO_TEAM)
    try:
        yield
    finally:
        _is_brief.reset(token)
        lent_team.reset(team)


@dataclass(frozen=True, eq=False)
class Function:
    """Native code, which stays loaded as long as this object lives. `call` releases the GIL."""

    address: int
    call: Callable[..., int]
    call_holding_gil: Callable[..., int]  # for code that reads Python's objects, or is quicker than a handover
    dependencies: list[object]


class kernel:
    """Decorates `emit(k, *arguments, **statics)`, a function that writes a kernel's body and may return its result.

    The positional arguments are the kernel's own. The keyword-only ones are hashable and are compiled in:
    `decorated(**statics)` is the cached `Function` for them.
    """

    effort = 2

    def __init__(self, emit: Callable[..., Expr | None]) -> None:
        self.emit = emit
        self.arity = len(inspect.getfullargspec(emit).args) - 1

    def __call__(self, **statics: Any) -> Function:
        with _lock:  # or two threads would both compile it, and the cache would keep only one's code loaded
            return _load(self, _is_brief.get(), **statics)

    def compile(self, target: Target, **statics: Any) -> tuple[bytes, list[object]]:
        """Compile the kernel. Return its object file, and the objects whose addresses the code holds."""
        k = Kernel(self.emit.__name__, self.arity, target)
        result = self.emit(k, *k.arguments, **statics)
        k.return_(0 if result is None else result)
        with _lock, llvm.create_context() as context, llvm.parse_assembly(str(k.module), context) as module:
            machine = _machine(target, 0 if _is_brief.get() else self.effort)
            module.data_layout = str(machine.target_data)
            module.verify()
            if not _is_brief.get():
                _optimize(module, machine)
            return machine.emit_object(module), k.dependencies


class cold_kernel(kernel):
    """A kernel with no loop over ids or rows. It is compiled with less effort, in a fifth of the time."""

    effort = 0


@functools.lru_cache(CACHED_FUNCTIONS)
def _load(source: kernel, is_brief: bool, /, **statics: Any) -> Function:
    name = source.emit.__name__
    with _lock:
        code, dependencies = source.compile(host(), **statics)
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(name)
        tracker = library.link(_linker(), f"{name}.{next(_library_numbers)}")
    address, types = tracker[name], [ctypes.c_int64] * (1 + source.arity)
    calls = ctypes.CFUNCTYPE(*types)(address), ctypes.PYFUNCTYPE(*types)(address)
    return Function(address, *calls, [tracker, *dependencies])


def _optimize(module: Any, machine: Any) -> None:
    """Run a few passes. Kernels are written vectorised and hoisted, so these do what -O2 would, in less time."""
    with (
        llvm.create_pipeline_tuning_options(speed_level=2) as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)


@functools.cache
def host() -> Target:
    with _lock:
        return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@functools.cache
def _machine(target: Target, effort: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=effort, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    """Return the JIT linker. It is ORC, because MCJIT crashes the process when a symbol is missing."""
    return llvm.create_lljit_compiler(use_jit_link=True)
