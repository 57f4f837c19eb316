"""From gradients to updates: accumulation, clipping, and PyTorch's SGD, Adam and AdamW."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import reduce

from ocannlc.formats.config.keys import KEYS
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import ConfigError
from ocannlc.formats.ir import program, shaped
from ocannlc.formats.ir.data import Filled
from ocannlc.formats.ir.dtypes import BY_NAME, DType
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import axes
from ocannlc.formats.ir.program import Update, Weight, declare
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.shaped import Access, Node, Pointwise, Shaped
from ocannlc.passes.common.values import Builder, Value
from ocannlc.passes.grad.rates import learning_rate

_SGD_KEYS = ("train.momentum", "train.nesterov")
_ADAM_KEYS = ("train.beta1", "train.beta2", "train.eps")
_NO_TOTAL = (
    "the learning rate decays over a number of steps that is not known: "
    "set train.total_steps on `grad`, or run the step with `train --steps`"
)
# The divisor of a loss that is a weighted mean. It is summed over a step's calls and ranks, as a gradient is.
DIVISOR = Weight(program.LOSS_WEIGHT, Ref("loss_weight"), DType.F32, (), "|->", None, trainable=False)


def check_settings(settings: Settings) -> None:
    """A setting that would have no effect is a mistake."""
    optimizer, schedule = settings.text("train.optimizer"), settings.text("train.schedule")
    unused = dict.fromkeys(_ADAM_KEYS if optimizer == "sgd" else _SGD_KEYS, f"--optimizer {optimizer}")
    if schedule != "wsd":
        keys = ("train.decay_frac", "train.final_frac") if schedule == "constant" else ("train.decay_frac",)
        unused |= dict.fromkeys(keys, f"train.schedule={schedule}")
    for key, reason in unused.items():
        if (setting := settings.chosen[key]).value != KEYS[key].default():
            raise ConfigError(f"{key} is set ({setting.source}), and has no meaning with {reason}")
    if settings.switch("train.nesterov") and not settings.number("train.momentum"):
        raise ConfigError("train.nesterov needs a train.momentum above 0")


def with_masters(model: Shaped, trained: Collection[Ref]) -> Shaped:
    """A narrow parameter would round most updates away, so it becomes f32, and the model reads a rounded copy of it."""
    namer, weights, copies = shaped.namer_for(model), [], []
    for weight in model.weights:
        if weight.tensor in trained and weight.dtype.is_narrow:
            master = Access(namer(f"{weight.tensor}_master"), axes(RESULT, weight.shape))
            copies.append(Node(weight.tensor, weight.dtype, weight.shape, Pointwise("cast", (master,))))
            weight = replace(weight.retyped(DType.F32), tensor=master.tensor)
        weights.append(weight)
    return Shaped(tuple(weights), tuple(replace(entry, nodes=(*copies, *entry.nodes)) for entry in model.entries))


class Step:
    """One entry's updates. `state` holds the weights that the optimizer adds, and all entries share it."""

    def __init__(self, builder: Builder, settings: Settings, state: dict[str, Weight]) -> None:
        self.builder, self.settings, self.state = builder, settings, state
        self.updates: list[Update] = []
        self.outputs: dict[str, Value] = {}
        self.optimizer = settings.text("train.optimizer")
        self.scalars = BY_NAME[settings.text("train.scalars")]
        usual_decay = 0.01 if self.optimizer == "adamw" else 0.0
        self.decay = usual_decay if settings.is_auto("train.weight_decay") else settings.number("train.weight_decay")
        # With accumulation, whether this call is the last of its step.
        self.is_due: Value | None = None

    def held(self, name: str, like: Weight | None = None) -> Value:
        """The optimizer's state of this name. It has the type of the parameter `like`, or else is a counter."""
        if name not in self.state:
            dtype, shape, rows = (like.dtype, like.shape, like.rows) if like else (DType.I64, (), "|->")
            self.state[name] = Weight(name, self.builder.namer(name), dtype, shape, rows, Filled(0.0), False)
        if (weight := self.state[name]).tensor not in self.builder.types:
            declare(self.builder.types, weight.tensor, weight.dtype, weight.shape)
        return self.builder.whole(weight.tensor)

    def slot(self, kind: str, parameter: Weight) -> Value:
        return self.held(f"{program.TRAINING_PREFIX}{kind}.{parameter.name}", parameter)

    def each(self, gradients: Mapping[Weight, Value], suffix: str) -> Iterator[tuple[Weight, Value]]:
        """Names the nodes that are added for a parameter after that parameter."""
        for parameter, gradient in gradients.items():
            self.builder.stem = f"{parameter.tensor}_{suffix}"
            yield parameter, gradient
        self.builder.stem = "optimizer"

    def advance(self, old: Value, new: Value) -> Value:
        self.updates.append(Update(old.tensor, (self.is_due.where(new, old) if self.is_due else new).tensor))
        return new

    def rate(self, step: Value) -> Value:
        settings, total = self.settings, None
        if settings.text("train.schedule") != "constant" and settings.is_auto("train.total_steps"):
            total = self.held(program.TOTAL_STEPS)
            total = self.builder.add(shaped.Require(total.tensor, (total > 0).tensor, _NO_TOTAL), total.dtype, ())
        elif settings.text("train.schedule") != "constant":
            total = self.builder.constant(settings.whole("train.total_steps"), DType.I64)
        return learning_rate(step.cast(self.scalars), total, settings)

    def weighted(self, division: Node) -> Node:
        """Makes the divisor of the loss an output. A call whose examples weigh nothing has a loss of 0, and not NaN."""
        assert isinstance(division.operation, Pointwise)
        total, divisor = division.operation.operands
        self.builder.stem, weight = f"{division.name}_weight", Value(self.builder, divisor, division.shape)
        self.outputs[program.LOSS_WEIGHT] = self.builder.reduce([weight], (), ()).cast(DIVISOR.dtype).apply("detach")
        nonzero = weight.apply("eq", 0).where(1, weight)
        return replace(division, operation=Pointwise("div", (total, nonzero.access)))

    def accumulated(self, gradients: Mapping[Weight, Value], count: int) -> dict[Weight, Value]:
        calls = self.held(program.CALLS)
        due = self.is_due = (calls + 1).apply("eq", count)
        self.updates.append(Update(calls.tensor, due.where(0, calls + 1).tensor))

        def summed(like: Weight, term: Value) -> Value:
            so_far = self.held(f"{program.GRADIENT_SUMS}{like.name}", like)
            self.updates.append(Update(so_far.tensor, due.where(0, so_far + term).tensor))
            return so_far + term

        each = self.each(gradients, "accumulated")
        if (weight := self.outputs.get(program.LOSS_WEIGHT)) is None:
            return {parameter: summed(parameter, gradient) / count for parameter, gradient in each}
        total = summed(DIVISOR, weight)
        total = total.apply("eq", 0).where(1, total)
        return {parameter: summed(parameter, g * weight.cast(g.dtype)) / total.cast(g.dtype) for parameter, g in each}

    def clipped(self, gradients: Mapping[Weight, Value], most: float) -> dict[Weight, Value]:
        squares = (self.builder.reduce([g, g], (), ()).cast(self.scalars) for _, g in self.each(gradients, "norm"))
        norm = self.outputs[program.GRADIENT_NORM] = reduce(Value.__add__, squares).apply("sqrt")
        scale = (most / (norm + 1e-6)).apply("min", 1)
        return {parameter: g * scale.cast(g.dtype) for parameter, g in self.each(gradients, "clipped")}

    def sgd(self, parameter: Weight, gradient: Value, rate: Value) -> Value:
        if momentum := self.settings.number("train.momentum"):
            old = self.slot("momentum", parameter)
            velocity = self.advance(old, old * momentum + gradient)
            gradient = gradient + velocity * momentum if self.settings.switch("train.nesterov") else velocity
        return gradient * rate.cast(gradient.dtype)

    def adam(self, parameter: Weight, gradient: Value, rate: Value, count: Value) -> Value:
        first, second, eps = map(self.settings.number, _ADAM_KEYS)
        mean, square = self.slot("mean", parameter), self.slot("square", parameter)
        mean = self.advance(mean, mean * first + gradient * (1 - first))
        square = self.advance(square, square * second + gradient * gradient * (1 - second))
        size = rate / (1 - self.builder.pointwise("pow", first, count))
        unbiasing = 1 / (1 - self.builder.pointwise("pow", second, count)).apply("sqrt")
        return mean * size.cast(mean.dtype) / (square.apply("sqrt") * unbiasing.cast(mean.dtype) + eps)

    def apply(self, gradients: Mapping[Weight, Value]) -> None:
        """Adds the updates of one call, given its gradients."""
        gradients = {parameter: gradient.apply("scale_down") for parameter, gradient in self.each(gradients, "grad")}
        if (count := self.settings.whole("train.accumulate")) > 1:
            gradients = self.accumulated(gradients, count)
        self.descend(gradients)

    def descend(self, gradients: Mapping[Weight, Value]) -> None:
        """Adds the optimizer's updates, given the gradients of a whole step."""
        builder, settings = self.builder, self.settings
        if most := settings.number("train.clip_norm"):
            gradients = self.clipped(gradients, most)
        step = self.held(program.STEP)
        rate = self.outputs[program.RATE] = self.rate(step)
        taken = self.advance(step, step + 1).cast(self.scalars)
        for parameter, gradient in self.each(gradients, "new"):
            old = kept = builder.whole(parameter.tensor)
            if self.decay and self.optimizer == "adamw":
                kept = old * (1 - rate * self.decay).cast(old.dtype)
            elif self.decay:
                gradient = gradient + old * self.decay
            if self.optimizer == "sgd":
                self.advance(old, kept - self.sgd(parameter, gradient, rate))
            else:
                self.advance(old, kept - self.adam(parameter, gradient, rate, taken))
