"""One rank's part in a data-parallel step: its gradients, their sum over the ranks, and the update that all make."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from statistics import median

import numpy as np

from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import InputError, UnsupportedError, counted
from ocannlc.formats.ir.program import GRADIENTS, LOSS_WEIGHT, RANK, TRAINING_PREFIX, Role, Weight, is_per_rank
from ocannlc.formats.tensors.weights import Array, cells_at
from ocannlc.runtime.buckets import Bucket, buckets_of
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.runtime.ranks import Ranks

_WARM_UP_STEPS, _TRIAL_STEPS = 2, 16
_LEAST_GAIN = 0.02


class Overlap:
    """Whether to sum buckets during the backward pass. Unless it is told, it tries both ways in turn, and then keeps
    overlap if that gained. The sums are the same either way, so the timing decides no bit."""

    def __init__(self, told: bool | None) -> None:
        self.is_on, self._seconds = bool(told), list[float]() if told is None else None

    @property
    def is_kept(self) -> bool:
        return self.is_on and self._seconds is None

    def observe(self, seconds: float) -> None:
        if self._seconds is None:
            return
        self._seconds.append(seconds)
        trial = self._seconds[_WARM_UP_STEPS:]
        self.is_on = len(trial) % 2 == 1
        if len(trial) == _TRIAL_STEPS:
            self.is_on, self._seconds = median(trial[1::2]) < (1 - _LEAST_GAIN) * median(trial[::2]), None


class Replica:
    def __init__(self, program: CompiledProgram, ranks: Ranks, settings: Settings, loss: str) -> None:
        self.program, self.ranks, self.loss = program, ranks, loss
        self._calls, self._bucket_bytes = settings.whole("train.accumulate"), settings.whole("train.bucket")
        self._loss_factor = 1 if settings.text("train.reduce") == "mean" else ranks.count
        self._object, self._block = program.unit.program, program.unit.weights
        self._update = [entry.role for entry in program.entries].index(Role.UPDATE)
        written = {update.weight for update in program.entries[0].updates}
        changing = {weight.name: weight for weight in program.declared_weights if weight.tensor in written}
        self._gradients = [weight for name, weight in changing.items() if name and name.startswith(GRADIENTS)]
        # The model's own state. Training's counters count the same on every rank.
        self._state = [weight for name, weight in changing.items() if name and not name.startswith(TRAINING_PREFIX)]
        self._buckets: dict[int, list[Bucket]] = {}
        self.overlap = Overlap(self._told_to_overlap(settings))
        # MPI libraries make no progress between calls, so overlap takes a thread that stays inside one.
        self._courier = ThreadPoolExecutor(1, "ocannlc-mpi")
        if RANK in program.weights:
            program.weights[RANK] = ranks.number

    def _told_to_overlap(self, settings: Settings) -> bool | None:
        """Whether to overlap, or None where only a trial can tell."""
        program, ranks = self.program, self.ranks
        is_possible = program.device is None and ranks.any_thread_may_call
        # Within one host a sum is all work and no waiting, so it takes a spare core to hide it.
        may_gain = is_possible and (ranks.on_host < ranks.count or program.threads < ranks.cores)
        if settings.is_auto("train.overlap"):
            return False if ranks.highest(not may_gain) else None
        with ranks.together():
            if settings.switch("train.overlap") and not is_possible:
                raise UnsupportedError("train.overlap=true needs the cpu back end, and an MPI that allows threads")
        return settings.switch("train.overlap")

    def __str__(self) -> str:
        overlap = " with overlap" if self.overlap.is_kept else ""
        return f"{self.ranks.count} ranks of {counted(self.program.threads, 'thread')}{overlap}"

    def _cells(self, weight: Weight) -> Array:
        return cells_at(weight, self.program.places[weight.tensor], self._block)

    def take_leaders_weights(self) -> None:
        """This must come before the first call, because setup kernels read weights too."""
        shared = [weight for weight in self.program.declared_weights if not is_per_rank(weight.name or "")]
        with self.program.on_host(read=shared, written=shared):
            for weight in shared:
                self.ranks.copy_from_leader(self._cells(weight))

    def buckets(self, variant: int) -> list[Bucket]:
        if variant not in self._buckets:
            self._buckets[variant] = buckets_of(self._object, self._block, variant, self._bucket_bytes)
        return self._buckets[variant]

    def _overlapped(self, variant: int, inputs: Sequence[Array], sent: list[Future[None]]) -> dict[str, Array]:
        buckets = self.buckets(variant)

        def send(kernels: int) -> None:
            while len(sent) < len(buckets) and buckets[len(sent)].kernels <= kernels:
                sent.append(self._courier.submit(self.ranks.add_up, buckets[len(sent)].cells))

        return self.program.run_in_parts(variant, inputs, sorted({bucket.kernels for bucket in buckets}), send)

    def _summed_gradients(
        self, variant: int, batches: Iterator[Mapping[str, Array]]
    ) -> tuple[float, float, InputError | None]:
        """Gives this rank's sum of losses, and their weight. One that fails still sums, since the others wait there."""
        loss, weight, error, sent = 0.0, 0.0, None, list[Future[None]]()
        try:
            for call in range(1, self._calls + 1):
                inputs = self.program.bind(next(batches), as_replica=True)[1]
                overlaps = call == self._calls and self.overlap.is_on
                outputs = self._overlapped(variant, inputs, sent) if overlaps else self.program.run(variant, inputs)
                own = outputs[LOSS_WEIGHT].item() if LOSS_WEIGHT in outputs else 1
                loss, weight = loss + own * outputs[self.loss].item(), weight + own
        except InputError as caught:
            error = caught
        for future in sent:
            future.result()
        with self.program.on_host(read=self._gradients, written=self._gradients):
            for bucket in self.buckets(variant)[len(sent) :]:
                self.ranks.add_up(bucket.cells)
        return loss, weight, error

    def _added_with_state(self, *numbers: float) -> list[float]:
        """The numbers' sums. In the same message, float state becomes the ranks' mean. Other state is rank 0's."""
        with self.program.on_host(read=self._state, written=self._state):
            floats = [self._cells(weight) for weight in self._state if weight.dtype.is_float]
            self.ranks.add_up(sums := np.concatenate([numbers, *(cells.astype(np.float64) for cells in floats)]))
            end = len(numbers)
            for cells in floats:
                cells[:] = sums[end : (end := end + len(cells))] / self.ranks.count
            for weight in self._state:
                if not weight.dtype.is_float:
                    self.ranks.copy_from_leader(self._cells(weight))
        return list(sums[: len(numbers)].tolist())

    def step(self, variant: int, batches: Iterator[Mapping[str, Array]]) -> tuple[float, dict[str, Array]]:
        """The global batch's loss, and the update's outputs. A failure on any rank is raised on all."""
        start = time.perf_counter()
        loss, weight, error = self._summed_gradients(variant, batches)
        seconds = time.perf_counter() - start
        loss, weight, failures, seconds = self._added_with_state(loss, weight, error is not None, seconds)
        if failures:
            self.ranks.fail(error)
        self.overlap.observe(seconds)
        return loss * self._loss_factor / weight if weight else math.nan, self.program.run(self._update, ())
