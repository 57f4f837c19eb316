"""`frontend`: from a model to the graph stage."""

import os
from collections.abc import Mapping
from pathlib import Path

from ocannlc.formats.errors import InputError, require_extra
from ocannlc.formats.ir.graph import Graph
from ocannlc.lang.collect import collect
from ocannlc.passes.frontend.selection import Selection, selected


def read_model(model: object, defines: Mapping[str, object], selection: Selection) -> Graph:
    """`model` is a path, a graph, tensors by name or an `onnx.ModelProto`."""
    if not isinstance(model, str | os.PathLike):
        if defines:
            raise InputError("only a .py model takes definitions")
        if type(model).__name__ == "ModelProto":
            return _read_onnx(model, selection)
        return selected(model if isinstance(model, Graph) else collect(model), selection)
    suffix = Path(model).suffix.lower()
    if suffix == ".py":
        from ocannlc.passes.frontend.python import run_model_file

        return selected(run_model_file(Path(model), defines), selection)
    if suffix != ".onnx":
        raise InputError(f"{model} is not a model: expected a .py or .onnx file")
    if defines:
        raise InputError("-D is for .py models; bind an ONNX model's named sizes with --dim")
    return _read_onnx(model, selection)


def _read_onnx(source: object, selection: Selection) -> Graph:
    require_extra("onnx", "reading an ONNX model")
    from ocannlc.passes.frontend.onnx.importer import import_model

    return collect(*import_model(source, {}, selection))
