"""Evaluates a program's scores on a data set, with the result of one batch that held all the examples.

An output that is linear in its sums over the batch, as a plain mean is, is the mean of the batches' outputs.
Any other is not: a mean under `ignore_index` divides one sum by another, and an RMSE takes a sum's root.
For those, the forward pass is compiled again, cut at its sums. They are averaged over the batches and then fed back.
A sum that reads another, as a variance reads a mean, takes one more pass over the data.
"""

from collections.abc import Mapping
from math import prod

import numpy as np

from ocannlc import driver
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.program import Role
from ocannlc.formats.ir.shaped import Entry, Shaped, namer_for
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.runtime.program import for_inputs
from ocannlc.train.batch_sums import BatchSums, port_name, reduction_of
from ocannlc.train.batches import Examples, largest_batch

_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class HeldOut:
    def __init__(self, step: CompiledProgram, path: PathLike, settings: Settings, batch: int | None = None) -> None:
        self.step, self.examples = step, Examples(step, path, settings.cache, batch or largest_batch(step))
        entry, self.forward = step.entries[self.examples.variant], step.__call__
        for other in step.entries:
            if other.role is Role.EVALUATION and other.inputs == entry.inputs:
                entry, self.forward = other, step.evaluate
        first_batch = self.examples.at(np.zeros(self.examples.batch, int))
        self.entry = entry = for_inputs(entry, [first_batch[port.name] for port in entry.inputs])
        outputs = [port for port in entry.outputs if port.dtype.is_float and prod(port.shape) == 1]
        self.names = [port.name for port in outputs]
        self.cut: CompiledProgram | None = None
        # An object that was made from affine text has no shaped source to look into.
        if outputs and isinstance(entry, Entry):
            trained = [weight.tensor for weight in step.declared_weights if weight.trainable]
            drawn = [port for port in entry.inputs if port.name in self.examples.drawn]
            self.found = BatchSums(entry, outputs, drawn, trained)
            if not self.found.is_linear:
                namer = namer_for(Shaped(tuple(step.declared_weights), (entry,)))
                unmeasured = settings.with_value("schedule.search", "model")
                self.cut = driver.compiled_entry(self.found.cut(namer), step, unmeasured)

    def _call(self, rows: Array, sums: Mapping[str, Array]) -> dict[str, Array]:
        batch = self.examples.at(rows)
        return self.cut(**batch, **sums) if self.cut else self.forward(**batch)

    def _over_the_data(self, reductions: Mapping[str, str], sums: Mapping[str, Array]) -> dict[str, Array]:
        """These outputs, reduced over the batches. A sum is scaled to the size of one batch."""
        batch, count, totals = self.examples.batch, self.examples.count, dict[str, Array]()
        for start in range(0, count, batch):
            outputs = self._call(np.minimum(np.arange(start, start + batch), count - 1), sums)
            for name, reduction in reductions.items():
                own = outputs[name].astype(np.float64)
                totals[name] = _COMBINE[reduction](totals[name], own) if name in totals else own
        # Copies of the last example filled the last batch, and are taken away again.
        copies = -count % batch
        alone = self._call(np.full(batch, count - 1), sums) if copies else {}
        for name in (name for name, reduction in reductions.items() if reduction == "sum"):
            extra = alone[name].astype(np.float64) * copies / batch if copies else 0
            totals[name] = (totals[name] - np.where(np.isfinite(extra), extra, 0)) * batch / count
        return totals

    def _whole_sums(self, cut: CompiledProgram) -> dict[str, Array]:
        in_step = {weight.tensor: weight for weight in self.step.declared_weights}
        cut.write_weights([(weight, self.step.read_weight(in_step[weight.tensor])) for weight in cut.declared_weights])
        depths, nodes = self.found.depths, self.found.sums
        sums: dict[str, Array] = {port_name(node): np.ones(node.shape) for node in nodes}
        for depth in range(1, max(depths.values()) + 1):
            due = {port_name(node): reduction_of(node) for node in nodes if depths[node.name] == depth}
            sums |= self._over_the_data(due, sums)
        return sums

    def evaluate(self) -> dict[str, float]:
        """The value of each output that is one float."""
        if not self.names:
            return {}
        sums = self._whole_sums(self.cut) if self.cut else {}
        if self.cut and self.found.per_example.isdisjoint(port.tensor for port in self.found.outputs):
            # They depend on the sums alone, so any batch will do.
            outputs = self._call(np.zeros(self.examples.batch, int), sums)
        else:
            outputs = self._over_the_data(dict.fromkeys(self.names, "sum"), sums)
        return {name: float(outputs[name].item()) for name in self.names}
