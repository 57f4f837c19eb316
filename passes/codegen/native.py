"""Has LLVM optimise a module and compile it for the target."""

from typing import Any

import llvmlite
from llvmlite import binding as llvm

from ocannlc.formats.cache import KernelCache
from ocannlc.formats.data import digest
from ocannlc.formats.machine import Cpu
from ocannlc.passes.codegen.driver import Module

_BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}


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

    def _optimised(self, module: Module) -> Any:
        machine = self.machines[module.hot]
        parsed = llvm.parse_assembly(module.text)
        parsed.triple, parsed.data_layout = self.triple, str(machine.target_data)
        parsed.verify()
        if module.hot:
            # The schedule has already decided what is unrolled and vectorized.
            tuning = llvm.create_pipeline_tuning_options(speed_level=1)
            tuning.loop_unrolling = tuning.loop_vectorization = False
            tuning.slp_vectorization = tuning.loop_interleaving = False
            builder = llvm.create_pass_builder(machine, tuning)
            builder.getModulePassManager().run(parsed, builder)
        return parsed

    def assembly(self, module: Module) -> str:
        return str(self.machines[module.hot].emit_assembly(self._optimised(module)))

    def object_file(self, module: Module, cache: KernelCache) -> bytes:
        key = digest(f"{self.identity} {module.hot}\n{module.text}".encode())
        if (code := cache.get(key)) is None:
            code = bytes(self.machines[module.hot].emit_object(self._optimised(module)))
            cache.put(key, code)
        return code
