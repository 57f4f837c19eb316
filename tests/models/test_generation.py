"""The GPT-2 example."""

import re
import runpy
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch.nn import functional

import ocannlc as oc
from tests.support import FIXTURES, ROOT, assert_close, shell, stages

MODEL = FIXTURES / "gpt2/model.py"
SIZES = {"layers": 2, "heads": 3, "width": 36, "vocabulary": 90, "context": 45}


def twin(weights, tokens):
    """The next token's logits, with no cache."""
    w = {name: torch.tensor(array, dtype=torch.float64) for name, array in weights.items()}

    def norm(x, name):
        return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for name in ("h.0", "h.1"):
        parts = (
            linear(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn").reshape(len(tokens), 3, 3, -1).permute(1, 2, 0, 3)
        )
        mixed = functional.scaled_dot_product_attention(*parts, is_causal=True).transpose(0, 1).flatten(1)
        x = x + linear(mixed, f"{name}.attn.c_proj")
        hidden = functional.gelu(linear(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc"), approximate="tanh")
        x = x + linear(hidden, f"{name}.mlp.c_proj")
    return (w["wte.weight"] @ norm(x[-1], "ln_f")).numpy()


def test_the_cache_gives_what_recomputing_does():
    drawn = oc.compile(MODEL, define=SIZES, dims={"length": 1}, reference=True)
    weights = {name: 3 * drawn.weights[name] for name in drawn.trainable_params}
    safetensors.numpy.save_file(weights | {"h.0.attn.bias": np.ones(3)}, "model.safetensors")
    program = oc.compile(MODEL, define=SIZES | {"weights": "model.safetensors"}, dims={"length": [1, 8]})
    # Whatever has not been filled must not be read.
    program.weights.assign({name: np.full((45, 3, 12), np.nan) for name in program.weights if name not in weights})
    text = np.random.default_rng(0).integers(90, size=19).tolist()
    for token in islice(runpy.run_path(MODEL.with_name("generate.py"))["continuation"](program, text.copy()), 26):
        assert token == twin(weights, text).argmax()
        text.append(token)
    assert_close(program(tokens=text[44:], start=44)["logits"], twin(weights, text), 1e-4)
    assert_close(program(tokens=[5] * 8, start=3)["logits"], twin(weights, text[:3] + [5] * 8), 1e-4)
    with pytest.raises(oc.InputError, match="the index 45 is out of range"):
        program(tokens=[1], start=45)


def test_no_variant_copies_or_packs_the_cache():
    model = runpy.run_path(MODEL)["main"](**SIZES | {"context": 2000})
    for entry in stages(model, {"length": [1, 8]})[0][-1].program.entries:
        large = [nest for _, nest in entry.nests() if nest.stage.type.cells >= 2000 * 36 and 12 in nest.stage.shape]
        assert [(nest.storage.space, nest.stage.scatter_base is not None) for nest in large] == [("weight", True)] * 4


def test_saved_weights_are_named_and_not_copied():
    safetensors.numpy.save_file({"w": np.arange(600, dtype="f4"), "half": np.ones(600, "f2")}, "w.safetensors")
    total = oc.param("a", oc.saved("w.safetensors", "w")) + oc.param("b", oc.saved("w.safetensors", "half"))
    assert [type(weight.data).__name__ for weight in stages(total)[0][1].program.weights] == ["Stored", "Inline"]
    np.testing.assert_array_equal(oc.compile(total)()["out"], np.arange(1, 601))
    with pytest.raises(oc.InputError, match="has no array 'hlaf'; did you mean 'half'"):
        oc.param("c", oc.saved("w.safetensors", "hlaf"))


@pytest.mark.slow
def test_greedy_text_equals_that_of_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    Path("fixtures").symlink_to(FIXTURES)
    _, session = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/guides/generation.md").read_text(), re.S | re.M)
    short = re.search('"(.*)" 64', session)[1]
    written = shell(session).stdout
    tokenizer, peer = (kind.from_pretrained("openai-community/gpt2") for kind in (AutoTokenizer, AutoModelForCausalLM))
    long = " ".join(f"Day {day} was {('wet', 'dry', 'cold')[day % 3]}." for day in range(15))
    written += shell(f"python fixtures/gpt2/generate.py gpt2.ocir gpt2/tokenizer.json '{long}' 64").stdout
    texts = [
        tokenizer.decode(peer.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=64, do_sample=False)[0])
        for prompt in (short, long)
    ]
    assert written.endswith("".join(f"{text}\n" for text in texts))
