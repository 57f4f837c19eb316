"""ocannlc: a tensor compiler. `import ocannlc as oc` gives the language, `oc.compile` and `oc.load`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names are imported on first use, because every command of a pipeline imports this package.
_HOMES = {
    "api": "compile from_onnx from_torch load load_into",
    "formats.tensors.checkpoints": "Checkpoint open_checkpoint save_checkpoint",
    "formats.errors": "CheckError ConfigError Error FormatError InputError ShapeError UnsupportedError",
    "lang.calls": "arange as_size concat dim einmax einsum gather scatter stretch transpose tropical with_updates",
    "lang.control": "cond fori_loop scan while_loop",
    "lang.elementwise": (
        "abs ceil clip cos detach erf exp floor log maximum minimum relu round rsqrt sigmoid sin sqrt tanh "
        "unless_evaluating unless_training where"
    ),
    "lang.leaves": "constant input normal param random saved uniform",
    "lang.tensor": "Tensor cast",
    "runtime.program": "Program",
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names.split()}

if TYPE_CHECKING:
    from ocannlc.api import *  # noqa: F403
    from ocannlc.formats.errors import *  # noqa: F403
    from ocannlc.formats.tensors.checkpoints import *  # noqa: F403
    from ocannlc.lang.calls import *  # noqa: F403
    from ocannlc.lang.control import *  # noqa: F403
    from ocannlc.lang.elementwise import *  # noqa: F403
    from ocannlc.lang.leaves import *  # noqa: F403
    from ocannlc.lang.tensor import Tensor as Tensor
    from ocannlc.lang.tensor import cast as cast
    from ocannlc.runtime.program import Program as Program
else:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name == "nn":
            return import_module("ocannlc.nn")
        if name not in _MODULES:
            raise AttributeError(
                f"module 'ocannlc' has no attribute {name!r}. Reductions are methods, as in x.sum(), layers and "
                "softmax are in ocannlc.nn, and oc.einsum multiplies and reshapes; see docs/guides/language.md"
            )
        globals()[name] = getattr(import_module(f"ocannlc.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES, "nn"})
