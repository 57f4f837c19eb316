"""Finds the output to differentiate, and the tensors to differentiate it by."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from math import prod

from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import InputError, suggestion
from ocannlc.formats.ir.program import GRADIENT_NORM, LOSS_WEIGHT, RATE, AnyEntry, Port, Role, TensorType, Weight
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Shaped


def loss_of(entries: Sequence[AnyEntry], settings: Settings) -> str:
    names = [port.name for port in entries[0].outputs if port.name not in (RATE, GRADIENT_NORM, LOSS_WEIGHT)]
    name = settings.text("train.loss")
    if settings.is_auto("train.loss") and name not in names:
        if len(names) > 1 and "loss" not in names:
            raise InputError(f"no output is named loss: choose one of {', '.join(names)} with --of")
        name = "loss" if "loss" in names else names[0]
    for entry in (entry for entry in entries if entry.role is not Role.UPDATE):
        if (port := next((port for port in entry.outputs if port.name == name), None)) is None:
            raise InputError(f"--of {name}: there is no such output{suggestion(name, names)}")
        if not port.dtype.is_float:
            raise InputError(f"--of {name}: it holds {port.dtype}, and only floats have gradients")
        if settings.text("train.optimizer") != "none" and prod(port.shape) != 1:
            found = TensorType(port.dtype, port.shape)
            raise InputError(f"--of {name}: an optimizer needs one number, and it is {found}")
    return name


def _matching(pattern: str, leaves: Sequence[Weight] | Sequence[Port]) -> list[Weight | Port]:
    return [leaf for leaf in leaves if leaf.name and (leaf.name == pattern or fnmatchcase(leaf.name, pattern))]


def chosen_leaves(program: Shaped, patterns: Sequence[str], *, with_inputs: bool) -> list[Weight | Port]:
    """Trainable parameters. With `with_inputs`, a pattern that matches none of them may match float inputs."""
    state = {update.weight for entry in program.entries for update in entry.updates}
    trainable = [w for w in program.weights if w.name and w.trainable and w.dtype.is_float and w.tensor not in state]
    inputs = [port for port in program.entries[0].inputs if with_inputs and port.dtype.is_float]
    if not patterns and not trainable:
        hint = f"; --wrt can name the inputs {', '.join(port.name for port in inputs)}" if inputs else ""
        raise InputError(f"the program has no trainable parameter{hint}")
    leaves: list[Weight | Port] = [*trainable, *inputs]
    chosen: set[Ref] = set()
    for pattern in patterns or ["*"]:
        if found := _matching(pattern, trainable) or _matching(pattern, inputs):
            chosen.update(leaf.tensor for leaf in found)
        elif frozen := _matching(pattern, program.weights):
            raise InputError(f"--wrt {pattern}: {frozen[0].name} is frozen or is state, so it gets no gradient")
        else:
            hint = suggestion(pattern, (leaf.name or "" for leaf in leaves))
            raise InputError(f"--wrt {pattern}: no trainable parameter has such a name{hint}")
    return [leaf for leaf in leaves if leaf.tensor in chosen]
