"""scripts/race.sh, as far as it goes without the peers: its checks, and its tables and statuses from saved results."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, shell


@pytest.fixture
def race(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts")

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["race", "--saved", "--results=.", *arguments.split()])
        try:
            status = importlib.import_module("race.__main__").main()
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def save(name, failures=(), **times):
    """The peak is 100 GFLOP/s, and the work is one GFLOP."""
    runs = {
        engine: {"rounds_ms": [9 * ms, ms, ms / 2], "error": 0, "flops": 1e9, "resident_mib": 2 * ms, "compile_s": 3}
        for engine, ms in times.items()
    }
    result = {"version": 1, "conditions": "a machine", "peak_flops": 1e11, "runs": runs, "failures": failures}
    Path(f"{name}.json").write_text(json.dumps(result))


@pytest.fixture(autouse=True)
def saved():
    save("gemm_1024", ocannlc=20, torch=30, openblas=16)
    save("minilm", ocannlc=12.5, torch=50, ort=40)
    save("lenet", ocannlc=10, torch=20)


def test_tables():
    done = shell(f"'{ROOT}/scripts/race.sh' minilm gemm_1024 --saved --results .", RACE_PYTHON=sys.executable)
    assert [line for line in done.stdout.splitlines() if line.startswith("|") and "---" not in line] == [
        "| Inference, ms | ocannlc | PyTorch | ONNX Runtime | OpenBLAS | Ratio |",
        "| gemm_1024 | 20.0 | 30.0 |  | 16.0 | 0.80 |",
        "| minilm | 12.5 | 50.0 | 40.0 |  | 3.20 |",
        "| Geometric mean |  |  |  |  | 1.60 |",
        "| Workload | GFLOP | Share of peak | Compile, s | Memory, MiB | Fastest peer | Its MiB |",
        "| gemm_1024 | 1.00 | 50% | 3.0 | 40 | OpenBLAS | 32 |",
        "| minilm | 1.00 | 80% | 3.0 | 25 | ONNX Runtime | 80 |",
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("gemm_1024 minilm --need 0.8 --geomean 1.59", 0, ""),
        ("gemm_1024 minilm --need 1", 1, "gemm_1024: the ratio is 0.800"),
        ("gemm_1024 minilm lenet --geomean 1.7", 1, "inference: the geometric mean is 1.600"),
        ("further_training", 1, "small_vgg_train: there is no result"),
        ("resnet18", 1, "resnet18: ort: wrong"),
        ("gpt2_mini", 0, ""),
        ("gpt2_mini --geomean 1", 1, "it has no peer"),
        ("call peak", 0, ""),
        ("call --targets", 0, ""),
        ("call peak --targets", 1, "peak: 80.0% misses the target of 85.0%"),
        ("call --need 1", 2, "none is named"),
        ("lenet --need nan", 2, "at least 0"),
        ("lenet5", 2, "nothing is named lenet5"),
        ("cifar_conv", 2, "cifar_conv.json is not a result"),
    ],
)
def test_statuses(race, arguments, status, message):
    save("resnet18", failures=["ort: wrong"])
    save("gpt2_mini", ocannlc=1)
    save("call", **{"ocannlc": 0.009, "ONNX Runtime": 0.02})
    save("peak", ocannlc=12.5, OpenBLAS=10)
    Path("cifar_conv.json").write_text('{"version": 1, "ru')
    found, _, errors = race(arguments)
    assert (found, message in errors, bool(errors)) == (status, True, bool(status)), errors


def test_growth(race):
    save("growth", small=10, large=95)
    assert "| large | 95.0 (9.5 times) | 190 (9.5 times) | 3.00 (1.0 times) |" in race("growth")[1]


@pytest.mark.parametrize(
    ("losses", "move", "message"),
    [
        ([4, 3.999, 3.998, 3.997], 1.02, None),
        ([4.001, 4, 3.999, 3.998], 1, "differs from PyTorch's"),
        ([4, 3.999, np.nan, 3.997], 1, "differs from PyTorch's"),
        ([4, 3.999, 3.998, 3.9971], 1, "does not fall"),
        ([4, 3.999, 3.998, 3.997], 1.04, "w does not move"),
    ],
)
def test_a_training_step_is_checked(monkeypatch, losses, move, message):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from race import checks, workloads

    monkeypatch.setattr(workloads, "CACHE", Path())
    (files := workloads.Workload("lenet")).onnx.parent.mkdir(parents=True)
    files.write("wanted", {"result": np.array([4, 3.999, 3.998, 3.997])})
    files.write("moves", {"w": np.ones(3)})
    step = checks.Step(iter(losses).__next__, iter([{"w": np.zeros(3)}, {"w": np.full(3, move)}]).__next__)
    if message:
        with pytest.raises(checks.RunnerError, match=message):
            checks.checked_error(step, files)
    else:
        assert checks.checked_error(step, files) == 0
