"""`frontend`: from a model to the graph stage."""

from collections.abc import Mapping
from pathlib import Path

from ocannlc.formats.errors import InputError, require_extra
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.graph import Graph


def read_model(path: PathLike, defines: Mapping[str, object]) -> Graph:
    suffix = Path(path).suffix.lower()
    if suffix == ".py":
        from ocannlc.passes.frontend.python import run_model_file

        return run_model_file(Path(path), defines)
    if suffix != ".onnx":
        raise InputError(f"{path} is not a model: expected a .py or .onnx file")
    if defines:
        raise InputError("-D is for .py models; bind an ONNX model's named sizes with --dim")
    return read_onnx(path)


def read_onnx(source: object) -> Graph:
    """A path or an `onnx.ModelProto`."""
    require_extra("onnx", "reading an ONNX model")
    from ocannlc.lang.collect import collect
    from ocannlc.passes.frontend.onnx.importer import import_model

    return collect(*import_model(source, {}))
