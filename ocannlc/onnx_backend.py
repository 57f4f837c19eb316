"""ONNX's standard back-end API. This module is itself a back end, as `onnx.backend.test.BackendTest` expects."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from ocannlc import api
from ocannlc.formats.errors import Error, InputError, UnsupportedError, suggestion
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.sizes import Named
from ocannlc.formats.tensors.arrays import conform
from ocannlc.formats.tensors.containers import packed
from ocannlc.formats.tensors.weights import Array
from ocannlc.lang.collect import collect
from ocannlc.passes.frontend.building.builder import UnknownValuesError
from ocannlc.passes.frontend.building.folding import MAX_KNOWN_CELLS
from ocannlc.passes.frontend.onnx.importer import declared_sizes, import_model, survey
from ocannlc.passes.frontend.onnx.ports import all_tensor_ports
from ocannlc.passes.frontend.onnx.tensors import SHORT_INTEGERS, element_type
from ocannlc.passes.frontend.selection import Selection, inputs_behind_sizes
from ocannlc.runtime.program import Program

__all__ = ["Backend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_MOST_PROGRAMS = 8


class PreparedModel(base.BackendRep):
    """Compiles at its first run, with its named sizes free, and with the values of small inputs that decide a size.

    A second such value gets one program for all values. Only what must be a constant, such as an axis, compiles again.
    Where free sizes cannot serve, as when one of them is 1 and must broadcast, it compiles for the run's own shapes.
    """

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, options
        self._inputs = [port.name for port in model.graph.input]
        self._optional = {port.name for port in model.graph.input if port.type.HasField("optional_type")}
        self._initialized = {tensor.name for tensor in model.graph.initializer}
        self._types = {
            port.name: (element_type(port.type.tensor_type.elem_type), declared_sizes(port))
            for port in all_tensor_ports(model.graph.input)
        }
        self._outputs = [port.name for port in model.graph.output]
        codes = {port.name: port.type.tensor_type.elem_type for port in model.graph.output}
        # A program gives these as bytes.
        self._short_outputs = {
            name: onnx.helper.tensor_dtype_to_np_dtype(code) for name, code in codes.items() if code in SHORT_INTEGERS
        }
        self._results = base.namedtupledict("Outputs", self._outputs)
        # The inputs that must be constants.
        self._constants: set[str] = set()
        # The first values of the small inputs that decide sizes, and whether all runs have had those.
        self._first_values: dict[str, bytes] | None = None
        self._is_specialised = True
        # The most recently used is last.
        self._programs: dict[object, Program | None] = {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes inputs by name or in the model's order. The outputs may be indexed either way."""
        if kwargs:
            raise InputError(f"run takes no option {', '.join(kwargs)}; give options to prepare")
        arrays = self._conformed(packed(self._named(inputs), self._types))
        self._is_specialised &= all(arrays[name].tobytes() == x for name, x in (self._first_values or {}).items())
        try:
            results = self._call(arrays, self._is_specialised)
        except Error:
            if self._is_specialised:
                raise
            # A size that data decides does not broadcast, and a constant one does.
            results = self._call(arrays, specialised=True)
        results |= {name: results[name].astype(dtype) for name, dtype in self._short_outputs.items()}
        return self._results(*(results[name] for name in self._outputs))

    def _call(self, arrays: Mapping[str, Array], specialised: bool) -> dict[str, Any]:
        shapes = {name: x.shape for name, x in arrays.items()}
        program = self._with_free_sizes(arrays, specialised) or self._program(arrays, shapes, specialised)
        assert program
        return program(**{name: arrays[name] for name in program.inputs})

    def _named(self, inputs: Any) -> Mapping[str, Any]:
        required = [name for name in self._inputs if name not in self._initialized]
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, Sequence) else [inputs]
            names = required if len(listed) == len(required) else self._inputs
            if len(listed) > len(names):
                raise InputError(f"the model has {len(names)} inputs, and was given {len(listed)}")
            inputs = dict(zip(names, listed, strict=False))
        for name in inputs:
            if name not in self._inputs:
                raise InputError(f"the model has no input {name!r}{suggestion(str(name), self._inputs)}")
        if missing := [name for name in required if name not in inputs and name not in self._optional]:
            raise InputError(f"the input {', '.join(missing)} is missing")
        return {name: inputs[name] for name in self._inputs if name in inputs}

    def _conformed(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        arrays, bound = {}, dict[str, int]()
        for name, values in inputs.items():
            dtype, declared = self._types[name]
            arrays[name] = conform(values, dtype, None, f"the input {name}")
            if declared is None:
                continue
            shape = arrays[name].shape
            for size, found in zip(declared, shape, strict=False):
                if isinstance(size, Named) and size.name.isidentifier():
                    bound.setdefault(size.name, found)
            wanted = [bound.get(size.name, size.name) if isinstance(size, Named) else size for size in declared]
            known = [size if isinstance(size, int) else found for size, found in zip(wanted, shape, strict=False)]
            if len(wanted) != len(shape) or known != list(shape):
                raise InputError(f"the input {name} has the shape {list(shape)}, and must have {wanted}")
        return arrays

    def _with_free_sizes(self, arrays: Mapping[str, Array], specialised: bool) -> Program | None:
        declared = [self._types[name][1] for name in arrays]
        has_names = any(isinstance(size, Named) for sizes in declared for size in sizes or ())
        if not has_names or None in declared or not self._initialized.isdisjoint(arrays):
            return None
        with suppress(InputError):
            if program := self._program(arrays, {}, specialised):
                program.bind({name: arrays[name] for name in program.inputs})
                return program
        return None

    def _program(self, arrays: Mapping[str, Array], shapes: Mapping[str, Shape], specialised: bool) -> Program | None:
        """The program for these shapes, or with none, for any. That is None if the model needs its sizes fixed."""

        def key() -> object:
            fixed = self._fixed(arrays, specialised)
            return *shapes.items(), *((name, x.shape, x.tobytes()) for name, x in fixed.items())

        if key() in self._programs:
            program = self._programs.pop(key())
        else:
            program = None
            with nullcontext() if shapes or not arrays else suppress(Error):
                program = self._compile(arrays, shapes, specialised)
        self._programs[key()] = program
        if len(self._programs) > _MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program

    def _fixed(self, arrays: Mapping[str, Array], specialised: bool) -> dict[str, Array]:
        names = self._constants.union(self._first_values or ()) if specialised else self._constants
        return {name: x for name, x in arrays.items() if name in names}

    def _is_shape_like(self, name: str, arrays: Mapping[str, Array]) -> bool:
        is_fixed_size = not any(isinstance(size, Named) for size in self._types[name][1] or ())
        return name not in self._initialized and is_fixed_size and arrays[name].size <= MAX_KNOWN_CELLS

    def _compile(self, arrays: Mapping[str, Array], shapes: Mapping[str, Shape], specialised: bool) -> Program:
        while True:
            try:
                model = collect(*import_model(self._model, {}, Selection(self._fixed(arrays, specialised)), shapes))
            except UnknownValuesError as error:
                if not error.inputs or any(arrays[name].size > MAX_KNOWN_CELLS for name in error.inputs):
                    raise
                self._constants |= error.inputs
                continue
            if self._first_values is None:
                self._first_values, deciding = {}, inputs_behind_sizes(model)
                # Unless that fixes every size, it would gain little, and cost a second compile.
                if deciding and all(self._is_shape_like(name, arrays) for name in deciding):
                    self._first_values = {name: arrays[name].tobytes() for name in deciding}
                    continue
            return api.compile(model, **self._options)


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Judged by its operators and types. A run may still refuse what only the shapes reveal."""
        try:
            cls.prepare(model, device)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Takes `set`, `profile`, `config` and `reference` as `oc.compile` does, and leaves a test runner's options."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"the device {device} is not supported; use CPU")
        if not isinstance(model, onnx.ModelProto):
            raise InputError(f"expected an onnx.ModelProto; found {model!r:.60}")
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        for name in options.keys() - (known := {"set", "profile", "config", "reference"}):
            raise InputError(f"there is no option {name!r}{suggestion(name, known)}")
        survey(model)
        return PreparedModel(model, options)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """In the newest opset, or in `opset_version`. A list of inputs skips those that the node leaves out."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"the node has {len(names)} inputs, and was given {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        ports = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.asarray(x).dtype), None)
            for name, x in inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = onnx.helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", ports, outputs), opset_imports=[opset])
        return cls.run_model(model, inputs, device, **kwargs)


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
