"""Has LLVM optimise a module and compile it for the target."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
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


class Compiler:
    def __init__(self, cpu: Cpu) -> None:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        self.triple = f"{cpu.architecture}-{llvm.get_process_triple().partition('-')[2]}"
        # Only the listed features, whatever else the processor named by `tune` has.
        options = {
            "cpu": _BASELINES[cpu.architecture],
            "features": ",".join(f"+{name}" for name in cpu.features),
            "reloc": "pic",
            "codemodel": "small",
        }
        target = llvm.Target.from_triple(self.triple)
        self.machines = {hot: target.create_target_machine(opt=2 * hot, **options) for hot in (False, True)}
        self.identity = f"{llvmlite.__version__} {llvm.llvm_version_info} {self.triple} {options}"

    def _optimised(self, text: str, hot: bool) -> Any:
        machine = self.machines[hot]
        parsed = llvm.parse_assembly(text)
        parsed.triple, parsed.data_layout = self.triple, str(machine.target_data)
        parsed.verify()
        if hot:
            # The schedule has already decided what is unrolled and vectorized.
            tuning = llvm.create_pipeline_tuning_options(speed_level=1)
            tuning.loop_unrolling = tuning.loop_vectorization = False
            tuning.slp_vectorization = tuning.loop_interleaving = False
            builder = llvm.create_pass_builder(machine, tuning)
            builder.getModulePassManager().run(parsed, builder)
        return parsed

    def assembly(self, module: Module) -> str:
        return str(self.machines[module.hot].emit_assembly(self._optimised(module.write(), module.hot)))

    def object_file(self, module: Module, cache: KernelCache) -> tuple[bytes, bool]:
        """The code, and whether it is new to the cache."""
        text = module.write()
        key = digest(f"{self.identity} {module.hot}\n{text}".encode())
        if (code := cache.get(key)) is not None:
            return code, False
        cache.put(key, code := bytes(self.machines[module.hot].emit_object(self._optimised(text, module.hot))))
        return code, True


def _object_file(cpu: Cpu, cache: KernelCache, module: Module) -> tuple[bytes, bool]:
    return compiler_for(cpu).object_file(module, cache)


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
    compile_one = partial(_object_file, cpu, cache)
    results: Iterator[tuple[bytes, bool]] = map(compile_one, modules)
    made = []
    with ExitStack() as cleanup:
        if processes := _process_pool(min(usable_cores(), len(modules) // _MODULES_PER_WORKER)):
            cleanup.callback(processes.shutdown, cancel_futures=True)
            results = processes.map(compile_one, modules)
        for result in results:
            made.append(result)
            tick()
    if any(new for _, new in made):
        cache.trim()
    return tuple(code for code, _ in made)


compiler_for = lru_cache(maxsize=4)(Compiler)
