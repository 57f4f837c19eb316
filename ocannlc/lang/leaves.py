"""Where values enter a model: inputs, parameters, constants and random draws."""

import numbers
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ocannlc.formats.errors import InputError, ShapeError
from ocannlc.formats.files import PathLike
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.data import Drawn, Filled, Inline
from ocannlc.formats.ir.dtypes import BY_NUMPY_NAME, DType, parse_dtype
from ocannlc.formats.ir.rows import Dim, Row, parse_row, parse_rows
from ocannlc.formats.ir.sizes import Named
from ocannlc.formats.targets.float_mode import in_standard_mode
from ocannlc.formats.tensors.arrays import conform
from ocannlc.formats.tensors.saved import SavedArrays
from ocannlc.lang.tensor import Tensor, Unrounded, cast, derive, is_between, make, open_bodies

RowLike = int | str | Sequence[int | str]
# The steps of random draws that are set aside for one run of a loop. It is odd, so that no bit is lost as they wrap.
_STEPS_OF_A_LOOP = (1 << 31) - 1


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise InputError(f"a name must be text, and not empty; found {name!r:.60}")
    return name


def input(name: str, shape: str | int, dtype: str | DType = "f32") -> Tensor:
    """An array that each call supplies, such as `"64|784"`. A size may be a name that `--dim` binds."""
    if not isinstance(shape, str | numbers.Integral):
        raise ShapeError(f'a shape is text, such as "64|784" or "2,3"; found {shape!r:.60}')
    return make(graph.Input(checked_name(name), *parse_rows(str(shape))), parse_dtype(dtype))


def _row(sizes: RowLike | None) -> Row | None:
    if sizes is None:
        return None
    entries = sizes if isinstance(sizes, list | tuple) else [sizes]
    if any(isinstance(entry, Tensor) for entry in entries):
        raise ShapeError("a parameter's row takes numbers; to size it by oc.dim, use it in a spec and give that dims=")
    return parse_row(",".join(map(str, entries)))


def _finite(**values: object) -> None:
    for name, value in values.items():
        if not is_between(value, -sys.float_info.max, sys.float_info.max):
            raise InputError(f"an initialiser's {name} is a finite number; found {value!r:.60}")


@in_standard_mode
def uniform(low: float = 0.0, high: float = 1.0, *, per_fan_in: bool = False) -> Drawn:
    """An initialiser. With `per_fan_in`, its spread is divided by the root of the input row's size."""
    _finite(low=low, high=high)
    return Drawn("uniform", (high - low) / 2, (high + low) / 2, per_fan_in)


def normal(mean: float = 0.0, std: float = 1.0, *, per_fan_in: bool = False) -> Drawn:
    """An initialiser. With `per_fan_in`, its spread is divided by the root of the input row's size."""
    _finite(mean=mean, std=std)
    return Drawn("normal", float(std), float(mean), per_fan_in)


@frozen
class _Saved:
    path: PathLike
    name: str


Values = ArrayLike | _Saved


def saved(path: PathLike, name: str) -> _Saved:
    """An initialiser: the array of this name in a .safetensors or .npz file."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"oc.saved takes the path of a file; found {path!r:.60}")
    return _Saved(path, checked_name(name))


def _holding(name: str | None, values: Values, dtype: DType, inputs: Row | None, outputs: Row | None) -> graph.Param:
    """A parameter with these values. The array's axes are the output row, then the input row."""
    if isinstance(values, _Saved):
        data, shape = SavedArrays(values.path, values.name).data(values.name, dtype)
    else:
        array = conform(values, dtype, None, f"the value of {name or 'a constant'}")
        data, shape = Inline(array.tobytes()), array.shape
    if 0 in shape:
        raise ShapeError(f"every size is at least 1, but the array has the shape {list(shape)}")
    dims = tuple(Dim(size) for size in shape)
    if outputs is None:
        outputs = dims[: len(dims) - len(inputs or ())]
    if inputs is None:
        inputs = dims[len(outputs) :]
    return graph.Param(name, data, inputs, outputs, given_shape=shape)


@in_standard_mode
def param(
    name: str,
    init: Drawn | Values | None = None,
    *,
    input: RowLike | None = None,
    output: RowLike | None = None,
    dtype: str | DType = "f32",
    trainable: bool = True,
    storage: str | DType | None = None,
) -> Tensor:
    """A weight. It has no batch axes, and a row that is not given is inferred from its uses.

    `init` is a number, an array, `oc.saved(...)`, `oc.uniform(...)` or `oc.normal(...)`. The default is uniform
    within one over the root of the input row's size. `storage` is the type to keep it in, whatever
    `precision.storage` is.
    """
    name, dtype, rows = checked_name(name), parse_dtype(dtype), (_row(input), _row(output))
    stored = None if storage is None else parse_dtype(storage)
    if stored and not dtype.widened is stored.widened is DType.F32:
        raise InputError(f"{name} holds {dtype}, and cannot be stored as {stored}: both must be f32 or narrower floats")
    if init is None or isinstance(init, Drawn):
        if not dtype.is_float:
            raise InputError(f"{name} holds {dtype}, so its init must be a number or an array")
        operation = graph.Param(name, init or uniform(-1.0, 1.0, per_fan_in=True), *rows)
    elif not isinstance(init, _Saved) and isinstance(init, numbers.Real):
        value = conform(init, dtype, (), f"the value of {name}").item()
        # Only an integer that no float holds is kept as one.
        filled = Filled(value if dtype.is_integer and float(value) != value else float(value))
        operation = graph.Param(name, filled, *rows)
    else:
        operation = _holding(name, init, dtype, *rows)
    return make(replace(operation, trainable=trainable and dtype.is_float, storage=stored), dtype)


def _default_type(values: np.ndarray) -> DType:
    """Floats are f32, unless they are too large for it."""
    natural = BY_NUMPY_NAME.get(values.dtype.name, DType.F32)
    if natural is DType.F64 and np.max(np.abs(values), where=np.isfinite(values), initial=0) > np.finfo("f4").max:
        return natural
    return DType.F32 if natural.is_float else natural


@in_standard_mode
def constant(values: ArrayLike, shape: str | None = None, dtype: str | DType | None = None) -> Tensor:
    """Fixed values. Their axes are all output axes, unless `shape` sorts them into rows.

    Floats with no `dtype` are f32, and keep all their digits wherever they meet f64.
    """
    if isinstance(values, Tensor):
        raise InputError("oc.constant takes an array, and this is a tensor already")
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"the value of a constant is not an array: {error}") from None
    batch, inputs, outputs = ((), None, None) if shape is None else parse_rows(shape)
    if any(isinstance(dim.size, Named) for row in (batch, inputs, outputs) for dim in row or ()):
        raise ShapeError(f"the shape of a constant takes numbers, and {shape!r} has a name")

    def holding(dtype: DType) -> graph.Param:
        parameter = _holding(None, values, dtype, inputs, None if outputs is None else batch + outputs)
        return replace(parameter, trainable=False)

    chosen = _default_type(array) if dtype is None else parse_dtype(dtype)
    tensor = make(holding(chosen), chosen)
    if dtype is None and chosen is DType.F32 and array.itemsize > chosen.size:
        tensor = replace(tensor, unrounded=Unrounded(holding(DType.F64)))
    labels = "".join(f"b{position}," for position in range(len(batch)))
    spec = f"|{labels}..o.. => {labels}|..o.."
    return derive(graph.Einsum(spec, (tensor.ref,)), chosen, (tensor,)) if batch else tensor


def random(like: Tensor, stream: str, step: Tensor | None = None) -> Tensor:
    """Uniform in [0, 1), shaped like a tensor. It depends on the seed, `stream`, `step` and a loop's trip."""
    if not isinstance(like, Tensor):
        raise InputError(f"a random draw is shaped like a tensor; found {like!r:.60}")
    if step is not None and not (isinstance(step, Tensor) and step.dtype.is_integer):
        raise InputError(f"the step of a random draw is an integer tensor; found {step!r:.60}")
    for loop in (body for body in reversed(open_bodies()) if not body.is_branch):
        step = loop.opening if step is None else cast(step, DType.I64) * _STEPS_OF_A_LOOP + loop.opening
    operation = graph.Random(like.ref, checked_name(stream), None if step is None else step.ref)
    return make(operation, DType.F32, (like,) if step is None else (like, step))
