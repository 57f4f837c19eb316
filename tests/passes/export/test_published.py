"""A published model, called from C."""

from pathlib import Path

import numpy as np
import pytest

from tests.passes.export.support import build
from tests.support import assert_close, shell

pytestmark = pytest.mark.slow


def test_minilm_gives_the_bits_of_run_with_no_python():
    from tests.models.test_published import OneOutput, export, padded_tokens, pretrained

    inputs = padded_tokens(name := "sentence-transformers/all-MiniLM-L6-v2")
    expected = export(OneOutput(pretrained("AutoModel", name), inputs), inputs)
    for key, tensor in inputs.items():
        tensor.numpy().tofile(key)
    shell(
        """
        ocannlc compile model.onnx -o minilm.ocir
        ocannlc run minilm.ocir --inputs in.npz -o out.npy
        ocannlc export minilm.ocir -o .
        rm minilm.ocir model.onnx*
        """
    )
    build("main.c", ".", "minilm", "main")
    shell("env -i ./main input_ids attention_mask out; rm minilm.weights")
    assert Path("out").read_bytes() == np.load("out.npy").tobytes()
    assert_close(np.load("out.npy"), expected, 1e-4)
