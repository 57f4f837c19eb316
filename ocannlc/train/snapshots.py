"""Saves a training run to its checkpoint, and resumes it from there."""

import json
import os
import shutil
import sys
from dataclasses import asdict, dataclass
from itertools import chain, count
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ocannlc.formats.config.keys import Value
from ocannlc.formats.errors import CheckError, FormatError, InputError
from ocannlc.formats.file_guard import updating
from ocannlc.formats.files import PathLike, creating, is_stream, reading, trying_to
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.program import CALLS, GRADIENT_SUMS, STEP, TOTAL_STEPS, is_per_rank
from ocannlc.formats.tensors import checkpoints
from ocannlc.formats.terminal import printable, unescaped
from ocannlc.runtime.program import Program

_RUN_KEY, _RUN_CHECKSUM_KEY = "ocannlc.run", "ocannlc.run_checksum"


@dataclass
class Run:
    """What decides the rest of a run, beside the program's weights. `drawn` counts examples."""

    drawn: int
    shuffle_seed: int
    conditions: dict[str, Value]


def note(message: str) -> None:
    """Prints above the progress bar."""
    tqdm.write(printable(f"ocannlc train: {message}"), unescaped(sys.stderr))


def set_aside(log: PathLike | None, checkpoint: PathLike | None = None) -> None:
    """Copies an earlier run's log, and moves its checkpoint, to names with one suffix that no file has yet."""
    if log and (is_stream(log) or not os.path.getsize(log)):
        log = None
    target = os.path.realpath(checkpoint) if checkpoint and os.path.islink(checkpoint) else checkpoint
    saved = checkpoints.saved_at(target) if target else None
    paths = [path for path in (log, saved and target) if path]
    suffixes = chain([".previous"], (f".previous.{number}" for number in count(2)))
    suffix = next(suffix for suffix in suffixes if not any(os.path.lexists(f"{path}{suffix}") for path in paths))
    with trying_to(f"set aside the earlier run's {' and '.join(map(str, paths))}"):
        if log:
            with updating(), reading(log) as old, open(f"{log}{suffix}", "xb", opener=creating) as copy:
                shutil.copyfileobj(old, copy)
            note(f"{log} has lines of another run, so it is kept as {log}{suffix}")
        if saved:
            os.rename(saved, f"{target}{suffix}")
            note(f"{checkpoint} is from another run, and has become {target}{suffix}; --resume would have continued it")


class Snapshots:
    def __init__(self, path: PathLike, program: Program) -> None:
        self.path, self.program = Path(path), program
        self.saved_step: int | None = None
        folder = Path(os.path.realpath(path)).parent
        if self.path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"cannot write {path}: it must be a file in a folder that exists and can be written")
        if self.path.exists():
            # So that a slip of the keyboard cannot replace a file of another kind.
            with updating(), checkpoints.checkpoint_file(path):
                pass
        checkpoints.remove_leftovers(path, "part")

    def resume(self, fresh: Run) -> Run:
        """With no checkpoint yet, a run starts from its beginning."""
        if checkpoints.saved_at(self.path) is None:
            note(f"there is no {self.path} yet, so this is a new run")
            return fresh
        with updating():
            checkpoint, weights = checkpoints.open_checkpoint(self.path), self.program.weights
        between_steps = not np.any(checkpoint.get(CALLS, 0))

        def matters(name: str) -> bool:
            """The total is this run's `--steps`. Between steps nothing is accumulated, so a step may be cut up anew."""
            if between_steps and (name == CALLS or name.startswith(GRADIENT_SUMS)):
                return name in checkpoint and name in weights
            return name != TOTAL_STEPS and not is_per_rank(name)

        arrays = {name: array for name, array in checkpoint.items() if matters(name)}
        try:
            weights.assign(arrays, exactly=list(filter(matters, weights)))
        except InputError as error:
            raise InputError(f"{self.path} does not fit the program: {error}") from None
        self.saved_step = int(weights[STEP])
        if _RUN_KEY not in checkpoint.metadata:
            note(f"{self.path} does not say where in the data it was, so that is worked out from its step")
            return fresh
        try:
            record = checkpoint.metadata[_RUN_KEY]
            if checkpoint.metadata.get(_RUN_CHECKSUM_KEY) not in (None, digest(record.encode())):
                raise ValueError("it does not match its checksum")
            stored = json.loads(record)
            run = Run(int(stored["drawn"]), int(stored["shuffle_seed"]), dict(stored["conditions"]))
            if not 0 <= run.drawn < 1 << 62:
                raise ValueError(f"it has drawn {run.drawn} examples")
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise FormatError(f"{self.path} is damaged: its record of the run is not valid ({error})") from None
        for name, value in fresh.conditions.items():
            if run.conditions.get(name, value) != value:
                note(f"warning: {name} was {run.conditions[name]} in {self.path}, and is now {value}")
        return Run(run.drawn, run.shuffle_seed, fresh.conditions)

    def kept(self) -> str:
        """The end of a message about a run that has failed."""
        if self.saved_step is None:
            return "nothing was saved"
        return f"{self.path} is kept as after {self.saved_step} steps"

    def save(self, run: Run) -> None:
        weights = self.program.weights
        arrays = {name: weights[name] for name in weights if not is_per_rank(name)}
        if CALLS in weights:
            # Ranks accumulate in their gradients. One process has sums for that, which are zero between steps.
            for weight in self.program.declared_weights:
                if weight.trainable and (name := f"{GRADIENT_SUMS}{weight.name}") not in arrays:
                    arrays[name] = np.zeros(weight.shape, weight.dtype.numpy)
        if (step := int(arrays[STEP])) == self.saved_step:
            return
        # A frozen weight may hold infinities on purpose, as a mask does.
        changing = {update.weight for entry in self.program.entries for update in entry.updates}
        names = (weight.name for weight in self.program.declared_weights if weight.tensor in changing and weight.name)
        if broken := [name for name in names if name in arrays and not np.isfinite(arrays[name]).all()]:
            raise CheckError(f"after step {step - 1}, {', '.join(broken[:5])} is not finite; {self.kept()}")
        record = json.dumps(asdict(run))
        checkpoints.save_checkpoint(self.path, arrays, {_RUN_KEY: record, _RUN_CHECKSUM_KEY: digest(record.encode())})
        self.saved_step = step
