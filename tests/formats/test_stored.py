"""Files that version 1 of each format wrote. They are never written again: later versions must still open them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import TARGETS, shell

STORED = Path(__file__).parent / "version1"


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.iterdir() if path.suffix in (".ocir", ".txt")))
def test_every_stage_still_runs(name):
    np.savez("case.npz", x=[1, 5, 1], y=[0, 3, 2], loss=1.5468383)
    foreign = name == "object.ocir" and "x86-64-v2" not in TARGETS
    shell(f"ocannlc run {STORED / name} --inputs case.npz --expect case.npz {'--reference' * foreign}")


def test_a_run_still_resumes():
    for name in ("run.safetensors", "run.jsonl"):
        shutil.copy(STORED / name, name)
    shell(
        f"""
        ocannlc schedule {STORED}/affine.ocir | ocannlc codegen |
            ocannlc train --data {STORED}/data.npz --steps 6 --checkpoint run.safetensors --log run.jsonl --resume
        """
    )
    losses = [json.loads(line)["loss"] for line in Path("run.jsonl").read_text().splitlines()]
    assert losses[4:] == pytest.approx([1.4753660, 1.3948852], rel=1e-5)
