"""`frontend`: from a model to the graph stage."""

import os
from collections.abc import Mapping
from pathlib import Path

from ocannlc.formats.errors import InputError, require_extra
from ocannlc.formats.files import MODEL_SUFFIXES
from ocannlc.formats.ir.graph import Graph
from ocannlc.lang.collect import collect
from ocannlc.passes.frontend.selection import Selection, selected


def read_model(model: object, defines: Mapping[str, object], selection: Selection) -> Graph:
    """`model` is a path, a graph, tensors by name, an `onnx.ModelProto` or a `torch.export.ExportedProgram`."""
    if not isinstance(model, str | os.PathLike):
        if defines:
            raise InputError("only a .py model takes definitions")
        if type(model).__name__ == "ModelProto":
            return _read_onnx(model, selection)
        if type(model).__name__ == "ExportedProgram":
            return _read_exported(model, selection)
        if any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__):
            raise InputError("a PyTorch module must be exported first: give torch.export.export(module, example)")
        return selected(model if isinstance(model, Graph) else collect(model), selection)
    suffix = Path(model).suffix.lower()
    if suffix == ".py":
        from ocannlc.passes.frontend.python import run_model_file

        return selected(run_model_file(Path(model), defines), selection)
    if suffix not in MODEL_SUFFIXES:
        raise InputError(f"{model} is not a model: expected a .py, .onnx or .pt2 file")
    if defines:
        raise InputError("-D is for .py models; bind another model's named sizes with --dim")
    return _read_onnx(model, selection) if suffix == ".onnx" else _read_exported(model, selection)


def _read_exported(source: object, selection: Selection) -> Graph:
    require_extra("torch", "reading a PyTorch program")
    from ocannlc.passes.frontend.torch.exported import import_program

    return selected(collect(*import_program(source, {})), selection)


def _read_onnx(source: object, selection: Selection) -> Graph:
    require_extra("onnx", "reading an ONNX model")
    from ocannlc.passes.frontend.onnx.importer import import_model

    return collect(*import_model(source, {}, selection))
