"""Reads a `torch.export` program, and makes its inputs, weights and outputs."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_flatten_with_path, tree_unflatten

from ocannlc.formats.errors import FormatError, InputError, UnsupportedError, suggestion
from ocannlc.formats.files import reading
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.data import Inline
from ocannlc.formats.ir.graph import Origin
from ocannlc.formats.ir.refs import refs_in
from ocannlc.formats.ir.rows import Dim
from ocannlc.formats.ir.sizes import Extent, Named, Size, calc
from ocannlc.lang.call_sites import CallSite
from ocannlc.lang.tensor import Tensor, cast, make
from ocannlc.passes.frontend.building.builder import Value
from ocannlc.passes.frontend.torch.conversion import Conversion, described
from ocannlc.passes.frontend.torch.functional import changes_an_activation_unseen, functional
from ocannlc.passes.frontend.torch.guards import assumptions
from ocannlc.passes.frontend.torch.registry import example_of
from ocannlc.passes.frontend.torch.state import identity_of
from ocannlc.passes.frontend.torch.tensors import as_array, element_type

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def _load(source: object) -> ExportedProgram:
    if isinstance(source, ExportedProgram):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a path, or what torch.export.export gives; found {source!r:.60}")
    with reading(source) as file:
        if not zipfile.is_zipfile(file):
            raise FormatError(f"{source} is damaged, or was not written by torch.export.save")
        file.seek(0)
        try:
            return torch.export.load(file)
        except Exception as error:
            raise FormatError(f"PyTorch {torch.__version__} cannot load {source}: {error}") from None


def _output_names(program: ExportedProgram) -> Iterator[str]:
    """A lone result is `out`. Others are named by their keys, fields or positions, as in `logits` or `out.0`."""
    structure = program.call_spec.out_spec
    for path, _ in tree_flatten_with_path(tree_unflatten([0] * structure.num_leaves, structure))[0]:
        keys = [str(step).strip("[].'") for step in path]
        yield ".".join(keys if keys and not keys[0].isdigit() else ["out", *keys])


class _Import(Conversion):
    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        self.program = program
        placeholders = program.graph.find_nodes(op="placeholder")
        self.leaves = list(zip(placeholders, program.graph_signature.input_specs, strict=True))
        # By every name that PyTorch has for them.
        self.weights: dict[str, Value] = {}

    def add_weights(self) -> list[Tensor]:
        """Tied weights are one, under the first of their names. The result is those that a state dict holds."""
        made, kept, stored = dict[object, Value](), [], {**self.program.constants, **self.program.state_dict}
        changed = {spec.target for spec in self.program.graph_signature.output_specs if spec.kind in _UPDATES}
        self.builder.site = CallSite(Origin("the module's weights"))
        for node, spec in self.leaves:
            if spec.kind not in _WEIGHTS:
                continue
            if (identity := identity_of(tensor := stored[spec.target])) not in made:
                is_saved = spec.target in self.program.state_dict
                name = spec.target if is_saved or spec.target in changed else None
                trainable = spec.kind is InputKind.PARAMETER and tensor.requires_grad
                shape, data = tuple(tensor.shape), Inline(as_array(tensor).tobytes())
                param = graph.Param(name, data, (), tuple(map(Dim, shape)), trainable, explicit=True, kept=is_saved)
                made[identity] = self.builder.adopt(
                    make(param, element_type(tensor.dtype), (), self.builder.site), shape
                )
                kept += [made[identity].tensor] if is_saved else []
            self.values[node] = self.weights[spec.target] = made[identity]
            if spec.kind is InputKind.PARAMETER and tensor.requires_grad and spec.target in changed:
                problem = f"the model changes its parameter {spec.target}, so that cannot be trained; freeze it"
                self.values[node] = made[identity].with_caveat("value", problem)
        return kept

    def add_inputs(self, given: Mapping[str, Tensor]) -> list[Tensor]:
        """An argument that is no tensor was fixed by the export."""
        nodes = {node.name: node for node, spec in self.leaves if spec.kind is InputKind.USER_INPUT}
        if symbolic := [name for name, node in nodes.items() if isinstance(example_of(node), torch.SymInt)]:
            raise UnsupportedError(f"the argument {symbolic[0]} is a dynamic int; pass it as a tensor")
        examples = {name: example_of(node) for name, node in nodes.items() if torch.is_tensor(example_of(node))}
        for name in given:
            if name not in examples:
                raise InputError(f"the model has no input {name!r}{suggestion(name, examples)}")
        cast_inputs = {name: cast(tensor, element_type(examples[name].dtype)) for name, tensor in given.items()}
        for name, tensor in cast_inputs.items():
            self.symbols.bind(examples[name].shape, [Extent(tensor.ref, n) for n in range(examples[name].ndim)])
            self.builder.adopt(tensor, ())
        for name, example in examples.items():
            self.symbols.bind(example.shape, [Named(f"{name}.{axis}") for axis in range(example.ndim)])
        for name, example in examples.items():
            dtype, shape = element_type(example.dtype), self.symbols.shape(example)
            self.values[nodes[name]] = (
                self._adapted(name, cast_inputs[name], shape) if name in given else self.input(name, dtype, shape)
            )
        return [self.values[nodes[name]].tensor for name in examples]

    def _adapted(self, name: str, given: Tensor, shape: list[Size]) -> Value:
        """A tensor of the language, with all its axes in the output row."""
        checked = tuple(calc("same", size, Extent(given.ref, axis)) for axis, size in enumerate(shape))
        adapter = graph.Reshape(given.ref, checked, len(shape))
        sources = [self.builder.values[ref].tensor for ref in refs_in(adapter)]
        return self.builder.adopt(make(adapter, given.dtype, sources, CallSite(Origin(f"the input {name}"))), shape)

    def results(self) -> dict[str, Value]:
        """The outputs that are tensors. What changes a weight becomes an update."""
        (output,) = self.program.graph.find_nodes(op="output")
        names, found = _output_names(self.program), {}
        for result, spec in zip(output.args[0], self.program.graph_signature.output_specs, strict=True):
            if spec.kind in _UPDATES:
                weight = self.weights[spec.target]
                self.builder.state[weight] = self.values[result].cast(weight.dtype).apply("detach")
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                found[f"{spec.target}.new"] = self.values[result]
            elif spec.kind is OutputKind.USER_OUTPUT:
                name, value = next(names), self.values.get(result)
                if name in found:
                    raise InputError(f"two of the model's results are named {name}")
                found |= {name: value} if isinstance(value, Value) else {}
        return found


def import_program(source: object, given: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The program's outputs, and its inputs. `given` supplies some of those, in place of new ones."""
    work = _Import(functional(program := _load(source)))
    inputs, weights = work.add_inputs(given), work.add_weights()
    shapes = {node.name: value.shape for node, value in work.values.items()}
    for holds, message in assumptions(work.program, work.symbols, shapes):
        work.require(holds, message)
    if refusals := work.convert_all(work.program.graph.nodes):
        raise UnsupportedError(f"the model uses operators that are not supported: {described(refusals)}")
    if not (results := work.results()):
        raise InputError("the model returns no tensor")
    if changes_an_activation_unseen(program):
        problem = "the model changes an activation in place under no_grad; assign its detached value instead"
        results = {name: x.with_caveat("gradient", problem) if x.dtype.is_float else x for name, x in results.items()}
    for condition, message in work.conditions:
        results = {name: value.requiring(condition, message) for name, value in results.items()}
    updates, outputs = work.builder.updates(), {name: value.tensor for name, value in results.items()}
    # As sources, the weights stay with any model that is built on an output.
    return {name: replace(x, sources=(*x.sources, *weights), updates=updates) for name, x in outputs.items()}, inputs
