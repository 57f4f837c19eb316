"""A published model, called from C."""

import wave
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.passes.export.support import build
from tests.support import ROOT, assert_close, shell
from tests.support.programs import run_onnxruntime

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


def test_a_piper_voice_speaks_as_it_does_in_onnxruntime():
    hub = pytest.importorskip("huggingface_hub")
    voice = hub.hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    shell(f"ocannlc compile {voice} -o voice.ocir && ocannlc export voice.ocir -o voice")
    build(ROOT / "scripts" / "speak.c", "voice", "voice", "speak")
    phonemes = [20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17, 10]

    def spoken(noise):
        shell(f"NOISE={noise} ./speak voice/voice.weights hello.wav {' '.join(map(str, phonemes))}")
        with wave.open("hello.wav") as file:
            assert (file.getnchannels(), file.getframerate()) == (1, 22050)
            return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32767

    ids = np.array([[1, 0, *(number for phoneme in phonemes for number in (phoneme, 0)), 2]])
    inputs = {"input": ids, "input_lengths": np.array(ids.shape[1:]), "scales": np.float32([0, 1, 0])}
    expected = run_onnxruntime(onnx.load(voice), inputs)["output"].ravel()
    np.testing.assert_allclose(spoken(0), expected, atol=2e-4)
    # Speech has loud and quiet stretches, and most of its energy lies below 4 kHz.
    samples = spoken(1)
    loudness = np.sqrt(np.mean(samples[: len(samples) // 512 * 512].reshape(-1, 512) ** 2, axis=1))
    power = np.abs(np.fft.rfft(samples)) ** 2
    assert 0.5 < len(samples) / 22050 < 3 and loudness.max() > max(0.05, 10 * loudness.min())
    assert power[np.fft.rfftfreq(len(samples), 1 / 22050) < 4000].sum() > 0.9 * power.sum()
