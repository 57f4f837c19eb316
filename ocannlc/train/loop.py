"""The training loop. A step is a function of the weights and its batch alone, so a resumed run repeats every bit."""

import math
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tqdm import tqdm

from ocannlc.formats.config.keys import KEYS, Value
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import CheckError, ConfigError, InputError
from ocannlc.formats.files import is_stream, sole_writer
from ocannlc.formats.ir.program import GRADIENT_NORM, LOSS_SCALE, LOSS_WEIGHT, RATE, STEP, TOTAL_STEPS
from ocannlc.formats.results.training_log import TrainingLog
from ocannlc.formats.tensors.weights import Array
from ocannlc.formats.terminal import unescaped
from ocannlc.passes.grad.selection import loss_of
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.runtime.ranks import Ranks
from ocannlc.runtime.replica import Replica
from ocannlc.train.batches import Examples
from ocannlc.train.held_out import HeldOut
from ocannlc.train.replicas import require_same
from ocannlc.train.snapshots import Run, Snapshots, note, set_aside

_SECONDS_BETWEEN_CHECKPOINTS = 60
_EVALUATIONS = 10


@dataclass(frozen=True, kw_only=True)
class Job:
    data: str
    eval_data: str | None
    steps: int | None
    checkpoint: str | None
    resume: bool
    log: str | None
    batch: int | None = None


@contextmanager
def _deferred_signals(*, only_first: bool) -> Iterator[list[int]]:
    """Collects requests to stop, so that the step under way ends and is saved."""
    received: list[int] = []

    def defer(number: int, frame: object) -> None:
        received.append(number)
        if only_first:
            signal.signal(number, signal.SIG_DFL)

    before = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Trainer:
    """Every rank takes the steps. Only rank 0 has held-out data and snapshots."""

    def __init__(self, program: CompiledProgram, settings: Settings, job: Job, ranks: Ranks) -> None:
        self.program, self.settings, self.job, self.ranks = program, settings, job, ranks
        self.total = job.steps or settings.whole("train.total_steps")
        self.calls, self.loss = settings.whole("train.accumulate"), loss_of(program.entries, settings)
        self.examples = Examples(program, job.data, settings.cache, job.batch)
        self.batch = self.examples.batch * ranks.count
        held_out, checkpoint = (job.eval_data, job.checkpoint) if ranks.leads else (None, None)
        self.held_out = None if held_out is None else HeldOut(program, held_out, settings, job.batch)
        self.snapshots = None if checkpoint is None else Snapshots(checkpoint, program)
        self.run = Run(-1, settings.whole("seed"), self._conditions())
        if self.snapshots and job.resume:
            self.run = self.snapshots.resume(self.run)
        if (step := int(program.weights[STEP])) > self.total:
            raise InputError(f"--steps is the total, {self.total}, and {step} have already been taken")
        self.replica: Replica | None = None
        self.log: TrainingLog | None = None

    def join(self) -> None:
        """The other ranks go on from where rank 0 is, so only it needs to see the checkpoint."""
        job, chosen = self.job, self.settings.chosen
        options = {"--steps": self.total, "--resume": job.resume, "--checkpoint": job.checkpoint, "--log": job.log}
        keys = {name: chosen[name].value for name in KEYS if name.startswith("train.") or name == "seed"}
        data = {f"the data's {name}": checksum for name, checksum in self.examples.checksums().items()}
        require_same(self.ranks, options | {"--eval-data": job.eval_data} | keys | data)
        self.replica = Replica(self.program, self.ranks, self.settings, self.loss)
        self.run = self.ranks.gathered(self.run)[0]
        if job.resume:
            self.replica.take_leaders_weights()

    def start(self) -> None:
        program, settings, ranks = self.program, self.settings, self.ranks
        self.step, self.scales_loss = int(program.weights[STEP]), LOSS_SCALE in program.weights
        if self.run.drawn < 0:
            self.run.drawn = self.step * self.calls * self.batch
        if TOTAL_STEPS in program.weights:
            program.weights[TOTAL_STEPS] = self.total
        seed = self.run.shuffle_seed if settings.switch("train.shuffle") else None
        self.batches: Iterator[dict[str, Array]] = self.examples.stream(self.run.drawn, seed, ranks.number, ranks.count)
        self.last_save = time.monotonic()

    def _conditions(self) -> dict[str, Value]:
        """What a resumed run must share with the first, to go on as that would have."""
        keys = [name for name, key in KEYS.items() if key.used_by == "grad" or name in ("seed", "train.shuffle")]
        found = {name: self.settings.chosen[name].value for name in keys if name != "train.replicas"}
        found |= {"the number of examples": self.examples.count, "the batch size": self.batch}
        return found | ({"the length of the decay": self.total} if TOTAL_STEPS in self.program.weights else {})

    def failure(self, problem: str) -> str:
        return f"step {self.step}: {problem}" + (f"; {self.snapshots.kept()}" if self.snapshots else "")

    def loss_and_outputs(self) -> tuple[float, dict[str, Array]]:
        if self.replica:
            return self.replica.step(self.examples.variant, self.batches)
        loss, weight = 0.0, 0.0
        for _ in range(self.calls):
            outputs = self.program(**next(self.batches))
            own = outputs[LOSS_WEIGHT].item() if LOSS_WEIGHT in outputs else 1
            loss, weight = loss + own * outputs[self.loss].item(), weight + own
        return loss / weight if weight else math.nan, outputs

    def take_step(self) -> dict[str, Any]:
        """Takes a step, and gives its line of the log."""
        try:
            loss, outputs = self.loss_and_outputs()
        except InputError as error:
            raise InputError(self.failure(str(error))) from None
        if not math.isfinite(loss):
            self.ranks.fail(CheckError(self.failure(f"the loss is {loss}")))
        line = {"step": self.step, "loss": loss, "lr": outputs[RATE].item()}
        if self.scales_loss:
            line["loss_scale"] = self.program.weights[LOSS_SCALE].item()
        self.step += 1
        self.run.drawn += self.calls * self.batch
        return line | ({"grad_norm": outputs[GRADIENT_NORM].item()} if GRADIENT_NORM in outputs else {})

    def evaluation_is_due(self) -> bool:
        auto = self.settings.is_auto("train.eval_every")
        period = -(-self.total // _EVALUATIONS) if auto else self.settings.whole("train.eval_every")
        return self.step % period == 0 or self.step == self.total

    def evaluate(self, held_out: HeldOut) -> dict[str, float]:
        try:
            found = held_out.evaluate()
        except InputError as error:
            raise InputError(f"{self.job.eval_data}: {error}") from None
        note(f"after {self.step} steps, held-out {', '.join(f'{name} {value:.4g}' for name, value in found.items())}")
        return found

    def checkpoint_is_due(self) -> bool:
        if self.settings.is_auto("train.checkpoint_every"):
            return time.monotonic() - self.last_save > _SECONDS_BETWEEN_CHECKPOINTS
        return self.step % self.settings.whole("train.checkpoint_every") == 0

    def save(self) -> None:
        if self.snapshots:
            self.snapshots.save(self.run)
        self.last_save = time.monotonic()

    def record(self, line: dict[str, Any]) -> None:
        """Evaluates, logs and saves after a step. If an evaluation or the log fails, no step is lost."""
        try:
            try:
                if self.held_out and self.evaluation_is_due():
                    line["eval"] = self.evaluate(self.held_out)
            finally:
                if self.log:
                    self.log.write(line)
        except (InputError, OSError):
            self.save()
            raise
        if self.checkpoint_is_due():
            self.save()

    def keep_earlier_run(self) -> None:
        """A run that has not resumed takes the names of its checkpoint and log, once its first step has succeeded."""
        if self.ranks.leads and (self.snapshots is None or self.snapshots.saved_step is None):
            set_aside(self.job.log, self.job.checkpoint)
            if self.log:
                self.log.start_afresh()

    def loop(self, stops: list[int]) -> int | None:
        """Takes the remaining steps. Gives the signal that stopped them early, on any rank."""
        first, start, line, stop = self.step, time.monotonic(), {}, 0
        # With None, tqdm draws only on a terminal.
        hidden = None if self.ranks.leads else True
        progress_bar = partial(tqdm, unit="step", file=unescaped(sys.stderr), leave=False, dynamic_ncols=True)
        with progress_bar(total=self.total, initial=first, disable=hidden) as bar:
            while self.step < self.total and not (stop := self.ranks.highest(stops[0] if stops else 0)):
                line = self.take_step()
                with self.ranks.together():
                    if self.step == first + 1:
                        self.keep_earlier_run()
                    self.record(line)
                bar.set_postfix_str(f"loss {line['loss']:.4g}", refresh=False)
                bar.update()
        with self.ranks.together():
            if self.ranks.leads:
                self.finish(line, (self.step - first) / (time.monotonic() - start))
        return stop or None

    def finish(self, last_line: dict[str, Any], speed: float) -> None:
        outcome = f"{'stopped' if self.step < self.total else 'done'} after {self.step} steps"
        if not last_line:
            if self.held_out:
                self.evaluate(self.held_out)
            note(f"{outcome}, none of them in this run")
            return
        self.save()
        kept = f"saved in {self.snapshots.path}" if self.snapshots else "with no --checkpoint to keep"
        team = f" on {self.replica}" if self.replica else ""
        note(f"{outcome}, loss {last_line['loss']:.4g}, {speed:.4g} steps a second{team}, {kept}")


def _check(program: CompiledProgram, settings: Settings, job: Job) -> None:
    if settings.text("train.optimizer") == "none" or STEP not in program.weights:
        raise InputError("this program is not a training step: build it with `grad --optimizer sgd`, adam or adamw")
    if job.resume and job.checkpoint is None:
        raise ConfigError("--resume needs --checkpoint")
    if job.steps is None and settings.is_auto("train.total_steps"):
        raise ConfigError("say how many steps to take in all, with --steps")


def train(program: CompiledProgram, settings: Settings, job: Job, ranks: Ranks) -> int | None:
    """Trains the program, and gives the signal that stopped it early, if one did."""
    # A rank may get one request twice: from a scheduler, and passed on by its launcher.
    with _deferred_signals(only_first=ranks.count == 1) as stops, ExitStack() as stack:
        with ranks.together():
            _check(program, settings, job)
            for path in (job.checkpoint, job.log) if ranks.leads else ():
                if path is not None and not is_stream(path):
                    stack.enter_context(sole_writer(path))
            trainer = _Trainer(program, settings, job, ranks)
        if ranks.count > 1:
            trainer.join()
        with ranks.together():
            trainer.start()
            if ranks.leads and job.log is not None:
                log = TrainingLog(job.log, trainer.step, partial(set_aside, job.log))
                trainer.log = stack.enter_context(closing(log))
        return trainer.loop(stops)
