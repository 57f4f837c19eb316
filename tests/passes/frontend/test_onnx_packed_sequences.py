"""Sequences whose length or positions only a call decides, and optionals, beside ONNX Runtime and PyTorch."""

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc import onnx_backend
from ocannlc.formats.ir.control import bodies
from ocannlc.lang.collect import collect
from tests.passes.frontend.test_onnx_control import floats
from tests.passes.frontend.test_onnx_import import parse
from tests.support import assert_close, shell
from tests.support.programs import run_onnxruntime

CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "back": np.int64(-1), "go": np.bool_(True), "nil": np.float32(0)}


@pytest.fixture(params=[True, pytest.param(False, marks=pytest.mark.slow)], ids=["reference", "native"])
def reference(request):
    return request.param


def assert_same(got, expected):
    if isinstance(expected, list):
        assert isinstance(got, list)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert got is None
    else:
        assert got.dtype == expected.dtype
        assert_close(got, expected)


def check(text, reference, *calls):
    model = parse(text, 18, **CONSTANTS)
    program = oc.compile(model, reference=reference)
    for call in calls:
        given = {name: x if x is None or isinstance(x, list) else np.asarray(x) for name, x in call.items()}
        got, expected = program(**given), run_onnxruntime(model, given)
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()))
    return program


def operations(text, kind):
    graph = collect(oc.from_onnx(parse(text, 18, **CONSTANTS)))
    return [node for node in graph.nodes if isinstance(node.operation, kind)]


def ragged(*lengths):
    return [floats(2, length, seed=n) for n, length in enumerate(lengths)]


APPENDS = """g (float[n,t,3] x, float[n,3] h) => (float[?,?,?] stacked, float[?,?] tall, float[?,?] wide, int64 count) {
    shape = Shape(x)  steps = Gather(shape, one)  first = SequenceConstruct(h)
    last, all = Loop(steps, go, h, first) <body = step (int64 i, bool c, float[?,3] old, seq(float[]) before)
        => (bool c2, float[?,3] new, seq(float[]) after) {
        c2 = Identity(c)  row = Gather<axis=1>(x, i)  sum = Add(old, row)  new = Tanh(sum)
        after = SequenceInsert(before, new)
    }>
    stacked = ConcatFromSequence<axis=-2, new_axis=1>(all)  count = SequenceLength(all)
    tall = ConcatFromSequence<axis=0>(all)  wide = ConcatFromSequence<axis=-1>(all)
}"""


def test_a_loop_appends_and_its_items_are_joined():
    check(APPENDS, False, *({"x": floats(n, t, 3), "h": floats(n, 3)} for n, t in [(2, 19), (1, 1), (4, 0), (0, 3)]))
    # Only the state is carried, and rows are scanned, so the time is linear.
    assert [node.dtype.is_float for node in operations(APPENDS, bodies.Carried)] == [True]
    assert len(operations(APPENDS, bodies.Scanned)) == 1


def test_a_branch_and_an_inner_loop_append(reference):
    text = """g (float[t,n] x, int64 times) => (seq(float[]) all, float[?] joined) {
        size = Shape(x)  steps = Gather(size, zero)  none = SequenceEmpty()
        all = Loop(steps, go, none) <body = step (int64 i, bool c, seq(float[]) s) => (bool c2, seq(float[]) s3) {
            c2 = Identity(c)  row = Gather(x, i)  total = ReduceSum<keepdims=0>(row)  is_kept = Greater(total, nil)
            s2 = If(is_kept) <
                then_branch = t () => (seq(float[]) a) { m = Greater(row, nil)  big = Compress(row, m)
                                                         a = SequenceInsert(s, big) },
                else_branch = e () => (seq(float[]) b) { b = Identity(s) }>
            s3 = Loop(times, go, s2) <body = inner (int64 j, bool d, seq(float[]) u) => (bool d2, seq(float[]) v) {
                d2 = Identity(d)  v = SequenceInsert(u, row)
            }>
        }>
        joined = ConcatFromSequence<axis=0>(all)
    }"""
    check(text, reference, {"x": floats(9, 4), "times": 0}, {"x": floats(3, 2, seed=1), "times": 2})
    assert not [node for node in operations(text, bodies.Carried) if node.dtype.is_float]


def test_a_loop_reads_and_erases_what_it_has_appended(reference):
    text = """g (int64[n] x, int64 steps) => (seq(int64[]) all) <int64 three = {3}> {
        first = SequenceConstruct(x, x)
        all = Loop(steps, go, first) <body = step (int64 i, bool c, seq(int64[]) s) => (bool c2, seq(int64[]) s3) {
            c2 = Identity(c)  newest = SequenceAt(s, back)  sum = ReduceSum(newest)  next = Concat<axis=0>(newest, sum)
            s2 = SequenceInsert(s, next)  count = SequenceLength(s2)  is_full = Greater(count, three)
            s3 = If(is_full) <then_branch = t () => (seq(int64[]) a) { a = SequenceErase(s2, zero) },
                              else_branch = e () => (seq(int64[]) b) { b = Identity(s2) }>
        }>
    }"""
    check(text, reference, *({"x": np.arange(n), "steps": steps} for n, steps in [(3, 6), (0, 1), (2, 0)]))


def test_data_gives_positions(reference):
    text = """g (seq(float[2,?]) s, float[2,k] x, int64 i, int32 j)
        => (float[2,?] item, seq(float[]) longer, seq(float[]) shorter, float[2,?] joined) {
        item = SequenceAt(s, j)  longer = SequenceInsert(s, x, i)  shorter = SequenceErase(s, j)
        joined = ConcatFromSequence<axis=1>(longer)
    }"""
    given = {"s": ragged(3, 0, 1, 5), "x": floats(2, 4)}
    calls = [given | {"i": i, "j": np.int32(j)} for i, j in [(0, 0), (4, 3), (-1, -1), (-4, 1), (2, -4)]]
    program = check(text, reference, *calls, calls[0] | {"s": ragged(2)})
    for wrong, message in [
        ({"i": 5}, "the position of the SequenceInsert node longer lies outside its sequence"),
        ({"j": -5}, "the Sequence(At|Erase) node"),
        ({"s": []}, "the Sequence(At|Erase) node"),
        ({"s": [floats(3, 1)]}, r"each item of the input s must have the shape \[2, \?\]"),
        ({"s": [floats(3)]}, "item 0 of the input s has 1 axes, and must have 2"),
        ({"s": floats(1, 2, 3)}, "must be a list of arrays"),
    ]:
        with pytest.raises(oc.InputError, match=message):
            program(**calls[0] | wrong)


def test_free_sizes_and_data_split(reference):
    text = """g (float[2,n] x, int64 each, int64[k] lengths) => (seq(float[]) a, seq(float[]) b, seq(float[]) c,
        float[?,2] d, float[?,?] e) {
        a = SplitToSequence<axis=1, keepdims=0>(x)  b = SplitToSequence<axis=1>(x, each)
        c = SplitToSequence<axis=-1>(x, lengths)  d = ConcatFromSequence<axis=0, new_axis=1>(a)
        e = ConcatFromSequence<axis=1>(c)
    }"""
    call = {"x": floats(2, 7), "each": 3, "lengths": np.int64([2, 0, 5])}
    program = check(text, reference, call, {"x": floats(2, 1), "each": 9, "lengths": np.int64([1])})
    for wrong, message in [({"each": 0}, "a length of at least 1"), ({"lengths": [2, 4]}, "do not add up")]:
        with pytest.raises(oc.InputError, match=message):
            program(**call | wrong)
    assert program(x=floats(2, 0), each=2, lengths=np.int64([]))["b"] == []


def test_a_map_takes_sequences_and_tensors(reference):
    text = """g (seq(float[2,?]) s, float[2,1] b) => (seq(float[]) sums, seq(int64[]) shapes, float[?,2,?] stacked) {
        sums, shapes = SequenceMap(s, b) <body = each (float[2,?] x, float[2,1] z) => (float[2,?] y, int64[2] shape) {
            y = Add(x, z)  shape = Shape(x)
        }>
        stacked = ConcatFromSequence<axis=0, new_axis=1>(s)
    }"""
    program = check(text, reference, {"s": ragged(3, 3, 3), "b": floats(2, 1)})
    with pytest.raises(oc.InputError, match="the ConcatFromSequence node stacked"):
        program(s=ragged(3, 2, 4), b=floats(2, 1))
    assert program(s=[], b=floats(2, 1))["sums"] == []


OPTIONALS = """g (float[n] x, optional(float[n]) b) => (float[n] y, optional(float[n]) same, optional(seq(float[])) s) {
    has = OptionalHasElement(b)  same = Identity(b)
    y, s = If(has) <
        then_branch = t () => (float[n] sum, optional(seq(float[])) both) {
            bias = OptionalGetElement(b)  sum = Add(x, bias)
            pair = SequenceConstruct(x, bias)  both = Optional(pair) },
        else_branch = e () => (float[n] neg, optional(seq(float[])) no) {
            neg = Neg(x)  no = Optional<type: type_proto = seq(float[])>() }>
}"""


def test_an_optional_may_be_absent(reference):
    program = check(OPTIONALS, reference, {"x": floats(3), "b": floats(3, seed=1)}, {"x": floats(4), "b": None})
    assert program(x=floats(2))["same"] is None
    always = parse("g (optional(float[2]) b) => (float[2] y) { y = OptionalGetElement(b) }")
    with pytest.raises(oc.InputError, match="needs an optional that is present"):
        oc.compile(always, reference=reference)(b=None)


def test_the_back_end_takes_lists_and_none():
    prepared = onnx_backend.prepare(parse(OPTIONALS), reference=True)
    assert_same(list(prepared.run([floats(2), None])), [-floats(2), None, None])
    assert_same(prepared.run({"x": floats(2), "b": floats(2)}).s, [floats(2)] * 2)


def test_the_command_line_takes_the_ports():
    text = "g (seq(float[?]) s, optional(float[1]) x) => (seq(float[]) t, bool has) {\n"
    onnx.save(parse(text + "t = SequenceErase(s)  has = OptionalHasElement(x) }"), "m.onnx")
    given = {"s:cells": np.float32([1, 2, 3]), "s:shapes": [[2], [1]], "x:present": False, "x": np.float32([0])}
    np.savez("in.npz", **given)
    shell("ocannlc run m.onnx --inputs in.npz -o out.npz")
    np.testing.assert_equal(dict(np.load("out.npz")), {"t:cells": [1, 2], "t:shapes": [[2]], "has": False})
    with pytest.raises(oc.InputError, match="s:cells must have as many cells as s:shapes describes"):
        oc.compile("m.onnx", reference=True)(**given | {"s:shapes": [[2], [2]]})


def exported(function, **axes):
    import torch

    class Module(torch.nn.Module):
        def forward(self, x, z):
            return function(x, z)

    example = tuple(torch.from_numpy(x) for x, _ in axes.values())
    free = {name: dict(enumerate(names)) for name, (_, names) in axes.items()}
    options = {"input_names": list(axes), "output_names": ["y"], "dynamic_axes": free}
    torch.onnx.export(Module(), example, "m.onnx", dynamo=False, **options)
    return lambda **given: function(*map(torch.from_numpy, given.values())).numpy()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("axis", [0, 1])
def test_pytorch_repeats_each_row(axis, reference):
    # The exporter writes a wrong shape if a later axis is free too.
    x = np.moveaxis(floats(3, 5), 0, axis).copy(), "rc"[: axis + 1]
    twin = exported(lambda x, z: x.repeat_interleave(z, axis), x=x, z=(np.int64([1, 2, 3]), "rc"[axis]))
    program = oc.compile("m.onnx", reference=reference)
    for z in np.int64([2, 0, 1, 4]), np.int64([3]):
        x = np.moveaxis(floats(len(z), 5), 0, axis).copy()
        assert_close(program(x=x, z=z)["y"], twin(x=x, z=z))


@pytest.mark.filterwarnings("ignore")
def test_pytorch_appends_and_stacks(reference):
    import torch

    @torch.jit.script
    def steps(x, h):
        outputs = []
        for t in range(x.size(1)):
            h = torch.tanh(h + x[:, t])
            outputs.append(h)
        return torch.stack(outputs, 1) + torch.cat(outputs).sum()

    twin = exported(steps, x=(floats(2, 3, 4), "bt"), z=(floats(2, 4), "b"))
    given = {"x": floats(3, 21, 4), "z": floats(3, 4)}
    assert_close(oc.compile("m.onnx", reference=reference)(**given)["y"], twin(**given))


def test_a_counted_loop_that_appends_has_gradients():
    import torch

    x, h, w = floats(2, 19, 3), floats(2, 3), floats(3, seed=1)
    text = APPENDS.replace("new = Tanh(sum)", "scaled = Mul(sum, w)  new = Tanh(scaled)")
    outputs = oc.from_onnx(parse(text, 18, w=w, **CONSTANTS))
    loss = (outputs["stacked"] * outputs["stacked"]).sum() + outputs["tall"].sum()
    got = oc.compile({"loss": loss}, wrt="w", reference=True)(x=x, h=h)
    weight, states = torch.tensor(w, requires_grad=True), [torch.tensor(h)]
    for row in torch.tensor(x).unbind(1):
        states.append(torch.tanh((states[-1] + row) * weight))
    (torch.stack(states).square().sum() + torch.cat(states).sum()).backward()
    assert_close(got["grad.w"], weight.grad.numpy(), 1e-4)
