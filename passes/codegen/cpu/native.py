"""Has LLVM optimise a module and compile it for the target."""

import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from multiprocessing import current_process, get_context
from signal import SIG_IGN, SIGINT, signal
from typing import Any

import llvmlite
from llvmlite import binding as llvm

from ocannlc.formats.cache import KernelCache
from ocannlc.formats.ir.data import digest
from ocannlc.formats.targets.host import usable_cores
from ocannlc.formats.targets.machine import Cpu
from ocannlc.passes.codegen.cpu.driver import Module

_BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}
_MODULES_PER_WORKER = 8

# That pass aborts on a copy through a masked access that LLVM has had to split, as with 64-bit cells.
llvm.set_option("ocannlc", "-x86-disable-avoid-SFB")


def _target(cpu: Cpu) -> tuple[str, dict[str, str]]:
    """The triple, and the options. Code gets only the listed features, whatever else the processor of `tune` has."""
    triple = f"{cpu.architecture}-{llvm.get_process_triple().partition('-')[2]}"
    features = ",".join(f"+{name}" for name in cpu.features)
    return triple, {"cpu": _BASELINES[cpu.architecture], "features": features, "reloc": "pic", "codemodel": "small"}


@lru_cache(maxsize=8)
def _machine(cpu: Cpu, hot: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, options = _target(cpu)
    return llvm.Target.from_triple(triple).create_target_machine(opt=2 if hot else 0, **options)


def _optimised(cpu: Cpu, text: str, hot: bool) -> Any:
    machine, parsed = _machine(cpu, hot), llvm.parse_assembly(text)
    parsed.triple, parsed.data_layout = _target(cpu)[0], str(machine.target_data)
    parsed.verify()
    if hot:
        # The schedule has already decided what is unrolled and vectorized.
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = False
        tuning.slp_vectorization = tuning.loop_interleaving = False
        builder = llvm.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(parsed, builder)
    return parsed


def assembly_of(module: Module, cpu: Cpu) -> str:
    return str(_machine(cpu, module.hot).emit_assembly(_optimised(cpu, module.write(), module.hot)))


def _object_file(cpu: Cpu, cache: KernelCache, module: Module) -> tuple[bytes, bool]:
    """The code, and whether it is new to the cache."""
    text = module.write()
    key = digest(f"{llvmlite.__version__} {llvm.llvm_version_info} {_target(cpu)} {module.hot}\n{text}".encode())
    if (code := cache.get(key)) is not None:
        return code, False
    cache.put(key, code := bytes(_machine(cpu, module.hot).emit_object(_optimised(cpu, text, module.hot))))
    return code, True


def _process_pool(workers: int) -> ProcessPoolExecutor | None:
    """Forked processes, because llvmlite lets only one thread into LLVM. None if they are not safe or possible."""
    if workers < 2 or sys.platform != "linux" or threading.active_count() > 1 or current_process().daemon:
        return None
    try:
        return ProcessPoolExecutor(workers, get_context("fork"), signal, (SIGINT, SIG_IGN))
    except (OSError, NotImplementedError, ImportError):
        # A pool needs POSIX semaphores, which a container without /dev/shm lacks.
        return None


def object_files(
    modules: Sequence[Module], cpu: Cpu, cache: KernelCache, tick: Callable[[], None]
) -> tuple[bytes, ...]:
    """Each module's machine code. `tick` is called after each."""
    pool = _process_pool(min(usable_cores(), len(modules) // _MODULES_PER_WORKER))
    made = []
    try:
        for result in (pool.map if pool else map)(partial(_object_file, cpu, cache), modules):
            made.append(result)
            tick()
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)
    if any(new for _, new in made):
        cache.trim()
    return tuple(code for code, _ in made)
