"""Has LLVM optimise a module and compile it for the target."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from multiprocessing import get_context
from signal import SIG_IGN, SIGINT, signal
from typing import Any

import llvmlite
from llvmlite import binding as llvm

from ocannlc.formats.cache import CodeCache, compiler_digest
from ocannlc.formats.ir.data import digest
from ocannlc.formats.targets.machine import Cpu
from ocannlc.passes.codegen.cpu.driver import Module
from ocannlc.passes.common.forking import cores_to_fork_for

_BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}
_MODULES_PER_WORKER = 4
# In a worker: the jobs that it got by forking, which spares pickling them.
_inherited: list[Callable[[], bytes]] = []
_setting_options = threading.Lock()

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


def _optimised(cpu: Cpu, module: Module) -> tuple[Any, Any]:
    """LLVM's machine, and the module that it is to compile."""
    machine, parsed = _machine(cpu, module.passes != "none"), llvm.parse_assembly(module.write())
    parsed.triple, parsed.data_layout = _target(cpu)[0], str(machine.target_data)
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = False
    tuning.slp_vectorization = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, tuning)
    if module.passes == "all":
        builder.getModulePassManager().run(parsed, builder)
    elif module.passes == "few":
        # The generator has unrolled, shared and hoisted. LLVM's whole pipeline takes eight times as long, for nothing.
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.run(parsed, builder)
    return machine, parsed


@contextmanager
def _without_strength_reduction() -> Iterator[None]:
    """The generator steps its own pointers. The option holds for the whole process, where Numba may share LLVM."""
    with _setting_options:
        llvm.set_option("ocannlc", "-disable-lsr=true")
        try:
            yield
        finally:
            llvm.set_option("ocannlc", "-disable-lsr=false")


def assembly_of(module: Module, cpu: Cpu) -> str:
    machine, parsed = _optimised(cpu, module)
    with _without_strength_reduction():
        return str(machine.emit_assembly(parsed))


def _object_file(cpu: Cpu, module: Module) -> bytes:
    machine, parsed = _optimised(cpu, module)
    with _without_strength_reduction():
        return bytes(machine.emit_object(parsed))


def _start_worker(cpu: Cpu, modules: Sequence[Module]) -> None:
    signal(SIGINT, SIG_IGN)
    _inherited[:] = [partial(_object_file, cpu, module) for module in modules]


def _inherited_object_file(number: int) -> bytes:
    return _inherited[number]()


def _process_pool(cpu: Cpu, modules: Sequence[Module]) -> ProcessPoolExecutor | None:
    """None if it is not worthwhile, safe or possible."""
    if (workers := min(cores_to_fork_for(), len(modules) // _MODULES_PER_WORKER)) < 2:
        return None
    try:
        return ProcessPoolExecutor(workers, get_context("fork"), _start_worker, (cpu, modules))
    except (OSError, NotImplementedError, ImportError):
        # A pool needs POSIX semaphores, which a container without /dev/shm lacks.
        return None


def object_files(
    modules: Sequence[Module], cpu: Cpu, cache: CodeCache, tick: Callable[[], None], meanwhile: Callable[[], object]
) -> tuple[bytes, ...]:
    """Each module's machine code. `tick` is called after each, and `meanwhile` once any workers have started."""
    toolchain = f"{compiler_digest()} {llvmlite.__version__} {llvm.llvm_version_info} {cpu} {_target(cpu)}"
    keys = [digest(f"{toolchain}\n{module.recipe}".encode()) for module in modules]
    code = {key: found for key in keys if (found := cache.get(key)) is not None}
    missing = {key: module for key, module in zip(keys, modules, strict=True) if key not in code}
    pool = _process_pool(cpu, list(missing.values()))
    try:
        if pool:
            made = pool.map(_inherited_object_file, range(len(missing)))
        else:
            made = (_object_file(cpu, module) for module in missing.values())
        meanwhile()
        for key, object_file in zip(missing, made, strict=True):
            cache.put(key, code.setdefault(key, object_file))
            tick()
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)
    if missing:
        cache.trim()
    return tuple(code[key] for key in keys)
