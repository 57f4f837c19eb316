"""Bad input gets one clear message and the documented exit status."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc.formats.targets.host import architecture
from tests.support import CLASSIFIER, shell, write

FOREIGN = "aarch64" if architecture() == "x86_64" else "x86-64-v3"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write(folder / "model.py", CLASSIFIER)
    write(folder / "named.py", "import ocannlc as oc\ndef main():\n    return oc.input('x', 'batch|width') + 1")
    x, y = np.zeros((5, 12), np.float32), np.zeros(5, np.int64)
    arrays = {
        "in": {"x": x, "y": y},
        "no_y": {"x": x},
        "narrow": {"x": x[:, :11], "y": y},
        "far": {"x": x, "y": y + np.array([0, 0, 1 << 40, 0, 0])},
        "negative": {"x": x, "y": y - 1},
        "typo": {"logit": x},
        "small_w1": {"w1": x},
        "empty": {},
    }
    for name, content in arrays.items():
        np.savez(folder / name, **content)
    text = "g (float[3] x) => (float[3] y) { a = ImageDecoder(x) b = ImageDecoder(a) y = acme.Secret(b) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> {text}'), folder / "odd.onnx")
    shell(
        f"""
        cd {folder}
        ocannlc frontend model.py | tee graph.ocir | ocannlc shapes -o shaped.ocir
        ocannlc compile model.py -o object.ocir
        head -c 3000 object.ocir > cut.ocir
        head -c 20 odd.onnx > cut.onnx
        """
    )
    return folder


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("codegen shaped.ocir", 2, "pipe it through `ocannlc lower | ocannlc schedule` first"),
        ("lower graph.ocir", 2, "pipe it through `ocannlc shapes` first"),
        ("run shaped.ocir --random-inputs --dim n=3", 2, "shaped IR takes any free sizes from its inputs"),
        ("run graph.ocir --random-inputs -D batch=3", 2, "-D is for .py models"),
        ("run shaped.ocir --random-inputs --find-divergence", 2, "it takes a model or an object"),
        ("run object.ocir --random-inputs --find-divergence --reference", 2, "and no --reference"),
        ("run object.ocir --inputs far.npz --find-divergence", 2, "the index 1099511627776 is out of range"),
        ("shapes shaped.ocir", 2, "`shapes` has already run"),
        ("shapes model.py", 2, "`ocannlc frontend` makes that"),
        ("shapes", 2, "standard input is empty"),
        ("lower absent.ocir", 2, "cannot read absent.ocir"),
        ("lower shaped.ocir -o absent/out.ocir", 2, "cannot write absent/out.ocir"),
        ("lower shaped.ocir > /dev/full", 2, "cannot write to standard output"),
        ("run cut.ocir", 2, "cut.ocir: it is damaged"),
        ("frontend cut.onnx", 2, "cut.onnx is damaged, or not an ONNX model"),
        ("frontend odd.onnx", 3, "not supported: ImageDecoder (2 nodes), acme.Secret"),
        ("frontend model.py -D bacth=2", 2, "did you mean 'batch'?"),
        ("frontend model.py -D batch=many", 2, "main expects batch to be of type int"),
        ("compile named.py --dim batch=2 --dim witdh=3", 2, "did you mean 'width'?"),
        ("compile named.py --dim batch=two", 2, "expected a whole number"),
        ("compile named.py --dim batch=9999999 --dim width=9999999", 3, "2^40 cells"),
        ("run object.ocir", 2, "the input x, y is missing"),
        ("run object.ocir --inputs no_y.npz", 2, "the input y is missing: no_y.npz holds x"),
        ("run object.ocir --inputs narrow.npz", 2, "the input x has the shape [5, 11], and must have [5, 12]"),
        ("run object.ocir --inputs model.py", 2, "model.py is not an .npz, .npy, .safetensors"),
        ("run object.ocir --inputs far.npz", 2, "the index 1099511627776 is out of range: model.py:11 takes 0 to 2"),
        ("run shaped.ocir --inputs far.npz", 2, "the index 1099511627776 is out of range: model.py:11 takes 0 to 2"),
        ("run object.ocir --inputs negative.npz", 2, "the index -1 is out of range"),
        ("run object.ocir --inputs in.npz --expect typo.npz", 2, "did you mean 'logits'?"),
        ("run object.ocir --inputs in.npz --expect empty.npz", 2, "nothing would be checked"),
        ("run object.ocir --inputs in.npz --expect in.npz", 2, "nothing would be checked"),
        ("run object.ocir --inputs in.npz --expect in.npz --rtol inf", 2, "must be finite"),
        ("run object.ocir --inputs in.npz --rtol 0.1", 2, "need --expect"),
        ("run object.ocir --inputs in.npz --weights small_w1.npz", 2, "the weight w1 has the shape [5, 12]"),
        ("run object.ocir --random-inputs --inputs small_w1.npz", 2, "give them with --weights: w1"),
        ("run object.ocir --inputs in.npz -o out.json", 2, "arrays are written as .npz, .npy or .safetensors"),
        ("frontend model.py -o ./model.py", 2, "would overwrite the source model.py"),
        ("compile model.py --weights typo.npz -o typo.npz", 2, "would overwrite the source typo.npz"),
        ("compile model.py --set cpu.target=x86-64", 2, "the most portable x86-64-v2"),
        (
            "lower shaped.ocir | ocannlc schedule | ocannlc show | sed /^setting/d > bare"
            " && ocannlc codegen bare --set backend=metal",
            2,
            "scheduled for cpu",
        ),
        ("compile model.py --weights typo.npz", 2, "not parameters: logit"),
        ("compile model.py --backend metal | ocannlc run --random-inputs", 3, "use --backend opencl"),
        ("compile model.py --set precision.weights=w3=bf16", 2, "w3 matches no weight"),
        ("compile model.py --set precision.weights=w1", 2, "GLOB=TYPE"),
        ("compile model.py --set cpu.target=pentium7", 2, "'pentium7' is not a processor"),
        (f"compile model.py --set cpu.target={FOREIGN} | ocannlc run --random-inputs", 3, "the code is for"),
    ],
)
def test_one_line_names_the_cause(files, command, status, message):
    done = shell(f"cd {files}; ocannlc {command}", status)
    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


def test_each_later_pass_adds_one_line_and_writes_nothing():
    done = shell("ocannlc frontend absent.py | ocannlc shapes | ocannlc lower -o out.ocir", 2)
    assert done.stderr.count("\n") == 3
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [("onnx", "frontend odd.onnx", "onnx"), ("pyopencl", "compile model.py --backend opencl", "opencl")],
)
def test_a_missing_extra_gives_the_line_that_installs_it(files, module, arguments, extra):
    without = f"import sys; sys.modules['{module}'] = None; from ocannlc.cli.main import main; main()"
    assert f"pip install 'ocannlc[{extra}]'" in shell(f'cd {files}; python -c "{without}" {arguments}', 3).stderr


def test_a_failing_model_shows_its_own_frames_and_prints_stay_out_of_the_ir():
    write("helper.py", "def scale():\n    return 1 / 0")
    write("model.py", "import helper\nprint('hello')\ndef main():\n    return helper.scale()")
    done = shell("ocannlc frontend model.py", 2)
    assert done.stdout == ""
    assert [line.split()[-1] for line in done.stderr.splitlines() if "File" in line] == ["main", "scale"]
    assert "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(("old", "new"), [("b2", "b1"), ("y", "x")])
def test_graph_text_cannot_use_a_name_twice(files, old, new):
    text = shell(f"ocannlc show {files}/graph.ocir").stdout
    write("twice.txt", text.replace(f'("{old}"', f'("{new}"'))
    assert f"are named '{new}'" in shell("ocannlc shapes twice.txt", 2).stderr


def test_what_a_models_child_process_prints_stays_out_of_the_ir():
    write("model.py", f"import os, sys\nos.system('echo child')\nsys.__stdout__.write('direct')\n{CLASSIFIER}")
    assert shell("ocannlc frontend model.py | ocannlc shapes -o shaped.ocir").stderr == "child\ndirect"


def test_a_weight_that_was_deleted_with_the_cache_is_named():
    write("big.py", "import ocannlc as oc\ndef main():\n    return oc.param('table', output=9000) + 1")
    np.savez("w.npz", table=np.arange(9000, dtype=np.float32))
    shell("ocannlc frontend big.py --weights w.npz | ocannlc shapes -o shaped.ocir; rm -r c", OCANNLC_CACHE_DIR="c")
    assert "the weight table is not where `frontend` left it" in shell("ocannlc run shaped.ocir", 2).stderr


def test_a_cache_that_cannot_be_written_gives_one_warning():
    write("file", "")
    done = shell("ocannlc compile --einsum 'i => i' --operand 3 --set cache.dir=file -o out.ocir")
    assert done.stderr.startswith("ocannlc: warning: cannot write to file/kernels")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nprofile: fastest", "ocannlc.yaml, line 2: there is no profile or file 'fastest'"),
        ("profile: mine.yaml", "mine.yaml, line 1: there is no profile or file 'absent'"),
        ("seed:\u00a01\nthreads: 2", "line 1: U+00A0 only looks like a space"),
        ("# a\u00a0note\ncpu:\n\u2003target: host", "line 3: U+2003 only looks like a space"),
    ],
)
def test_a_mistake_in_a_config_file_names_its_line(text, message):
    write("mine.yaml", "extends: absent")
    Path("ocannlc.yaml").write_text(text, "utf-8")
    assert message in shell("ocannlc config", 2).stderr


def test_mistakes_from_python_are_told_in_its_terms():
    with pytest.raises(oc.ConfigError, match=r"^Python call: unknown setting 'sead'"):
        oc.compile(oc.input("x", "3"), set={"sead": 1})
    kinds = (np.float16, np.dtype(np.uint8), np.bool_)
    assert [str(oc.input("x", "3", dtype=kind).dtype) for kind in kinds] == ["f16", "u8", "bool"]
