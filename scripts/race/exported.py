"""The files of an exported workload, in the user's cache."""

import os
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np

from race.workloads import WORKLOADS

Arrays = dict[str, np.ndarray]

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "ocannlc-race"


@dataclass(frozen=True)
class Exported:
    """Beside the model are sets of arrays.

    inputs    by name
    wanted    `result`, which is PyTorch's output or its first losses, and `flops`
    moves     what those training steps added to each parameter
    weights   the parameters, where JAX needs them
    """

    name: str

    @property
    def folder(self) -> Path:
        return CACHE / "exported" / self.name

    @property
    def onnx(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def rate(self) -> float | None:
        return WORKLOADS[self.name].rate

    def read(self, part: str) -> Arrays:
        with np.load(self.folder / f"{part}.npz") as arrays:
            return dict(arrays)

    def write(self, part: str, arrays: Arrays) -> None:
        np.savez(self.folder / f"{part}.npz", **arrays)

    def _stamp(self) -> Path:
        here = Path(__file__).parent
        sources = b"".join(path.read_bytes() for path in (here / "export.py", *sorted(here.glob("models/*.py"))))
        return self.folder / f"from-{sha256(sources + repr(WORKLOADS[self.name]).encode()).hexdigest()[:16]}"

    def is_current(self) -> bool:
        return self._stamp().exists()

    def mark_current(self) -> None:
        self._stamp().touch()
