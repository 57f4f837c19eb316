"""The Llama example, and the key-value cache that it is built on."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional

import ocannlc as oc
from ocannlc import nn
from tests.passes.export.support import assert_same_bits
from tests.passes.export.test_free_sizes import exported
from tests.support import FIXTURES, ROOT, assert_close, shell, stages
from tests.support.quantized import relative_error

MODEL, CHAT = FIXTURES / "llama/model.py", FIXTURES / "llama/chat.py"
CONFIG = runpy.run_path(MODEL)["SMALL"] | {"head_dim": 32, "rope_theta": 500.0, "max_position_embeddings": 3000}


def write_folder(config):
    """Two shards of bf16, as transformers saves them. It gives the weights."""
    width, hidden, vocabulary = (config[key] for key in ("hidden_size", "intermediate_size", "vocab_size"))
    shapes = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
    shapes |= {} if config.get("tie_word_embeddings") else {"lm_head": (vocabulary, width)}
    parts = {"self_attn.q_proj": (192, width), "self_attn.k_proj": (64, width), "self_attn.v_proj": (64, width)}
    parts |= {"self_attn.o_proj": (width, 192), "input_layernorm": (width,), "post_attention_layernorm": (width,)}
    parts |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in parts.items()}
    torch.manual_seed(0)
    weights = {f"{name}.weight": ((len(s) == 1) + 0.1 * torch.randn(s)).bfloat16() for name, s in shapes.items()}
    files = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(weights)}
    Path("model").mkdir()
    for file in set(files.values()):
        safetensors.torch.save_file({name: weights[name] for name in files if files[name] == file}, f"model/{file}")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    Path("model/config.json").write_text(json.dumps(config))
    return {name.removesuffix(".weight"): values.double() for name, values in weights.items()}


def twin(w, tokens):
    """The next token's logits, with no cache."""
    turns = torch.polar(
        torch.tensor(1.0).double(), torch.arange(len(tokens))[:, None] * 500 ** (-torch.arange(16).double() / 16)
    )

    def norm(x, name):
        return functional.rms_norm(x, x.shape[-1:], w[name], 1e-5)

    def rotated(x):
        turned = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([turned.real, turned.imag], -1)

    x = w["model.embed_tokens"][tokens]
    for name in ("model.layers.0", "model.layers.1"):
        y = norm(x, f"{name}.input_layernorm")
        q, k, v = ((y @ w[f"{name}.self_attn.{part}_proj"].T).unflatten(1, (-1, 32)).transpose(0, 1) for part in "qkv")
        mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + mixed.transpose(0, 1).flatten(1) @ w[f"{name}.self_attn.o_proj"].T
        y = norm(x, f"{name}.post_attention_layernorm")
        gate, up = (y @ w[f"{name}.mlp.{part}_proj"].T for part in ("gate", "up"))
        x = x + (functional.silu(gate) * up) @ w[f"{name}.mlp.down_proj"].T
    return (w.get("lm_head", w["model.embed_tokens"]) @ norm(x[-1], "model.norm")).numpy()


def test_the_cache_gives_what_recomputing_does_and_reads_only_what_is_filled():
    weights = write_folder(CONFIG | {"vocab_size": 2000})
    program, text = oc.compile(MODEL, define={"folder": "model"}), list(range(700, 1000))
    assert [entry.name for entry in program.entries] == ["length=1", "length=0..3000"]
    program.save("model.ocir")
    assert Path("model.ocir").stat().st_size < 2 * sum(w.numel() for w in weights.values()) + 500_000
    program = oc.load("model.ocir")
    caches = [name for name in program.weights if name.endswith((".keys", ".values"))]
    program.weights.assign({name: np.full((3000, 2, 32), np.nan) for name in caches})
    for start, end in [(0, 1), (1, 140), (140, 141), (141, 142), (142, 300), (20, 23)]:
        assert_close(program(tokens=text[start:end], start=start)["logits"], twin(weights, text[:end]), 1e-4)
    program.save("model.ocir")
    for start, tokens in [(2999, [1, 2]), (-1, [1])]:
        with pytest.raises(oc.InputError, match="the cache holds 3000 positions, and these tokens lie outside it"):
            program(tokens=tokens, start=start)
    assert_close(oc.load("model.ocir")(tokens=text[23:24], start=23)["logits"], twin(weights, text[:24]), 1e-4)


def test_no_work_grows_with_what_the_cache_could_hold():
    write_folder(CONFIG)
    for block in stages(runpy.run_path(MODEL)["main"]("model"), {"length": [1, range(2, 500)]})[0][-1].program.entries:
        nests = [nest for _, nest in block.nests() if max(nest.stage.typical.extents.values(), default=0) > 1000]
        assert all(nest.storage.space == "weight" and nest.stage.scatter_base for nest in nests)
        assert len(nests) in (0, 4)


def test_the_chat_script_streams_answers_and_goes_on_from_its_cache():
    weights = write_folder(CONFIG | {"tie_word_embeddings": True, "eos_token_id": [299]})
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(300)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("model/tokenizer.json")
    template = "{{ bos_token }} {% for m in messages %}{{ m.content }} w2 {% endfor %}"
    Path("model/tokenizer_config.json").write_text(
        json.dumps({"bos_token": {"content": "w1"}, "chat_template": template})
    )
    oc.compile(MODEL, define={"folder": "model", "context": 20}).save("model.ocir")
    text, expected = [1], ""
    for question in ([5, 6], [7]):
        text += [*question, 2]
        for _ in range(3):
            text.append(int(twin(weights, text).argmax()))
        expected += " ".join(f"w{token}" for token in text[-3:]) + "\n"
        text.append(2)
    chat = f"python '{CHAT}' model.ocir model"
    assert shell(f"printf 'w5 w6\\nw7\\n' | {chat} --temperature 0 --most 3").stdout == expected
    assert "the cache holds 20 positions" in shell(f"{chat} w5 --seed 1", 1).stderr


def test_sampling_follows_the_temperature_and_keeps_to_the_nucleus():
    sample, generator = runpy.run_path(CHAT)["sample"], np.random.default_rng(0)
    logits = 0.5 * np.log([0.1, 0.5, 0.15, 0.25])
    for top_p, expected in [(1, [0.1, 0.5, 0.15, 0.25]), (0.7, [0, 2 / 3, 0, 1 / 3]), (0, [0, 1, 0, 0])]:
        draws = [sample(logits, 0.5, top_p, generator) for _ in range(2000)]
        np.testing.assert_allclose(np.bincount(draws, minlength=4) / 2000, expected, atol=0.03)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"model_type": "gemma"}, "model_type"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"sliding_window": 99}, "-D context=99"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"mlp_bias": True}, "has no array model.layers.0.mlp.gate_proj.bias"),
        ({"num_hidden_layers": 1}, "arrays that config.json has no use for, such as model.layers.1"),
        ({"num_hidden_layers": 3}, "has no array model.layers.2"),
    ],
)
def test_a_model_that_differs_is_refused(change, problem):
    write_folder(CONFIG | change)
    with pytest.raises(oc.Error, match=problem):
        oc.compile(MODEL, define={"folder": "model"})


def test_a_block_with_a_cache_continues_the_block_without_one():
    x = oc.input("x", "length|24")
    cache = nn.KeyValueCache(x, oc.input("start", "", dtype="i64"), 30)
    whole, cached = (oc.compile(nn.pre_norm_block(x, "b", 2, 8, 16, rotary=True, cache=each)) for each in (None, cache))
    rows = np.random.default_rng(0).standard_normal((9, 24), "f4")
    parts = [cached(x=rows[start:end], start=start)["out"] for start, end in [(0, 5), (5, 6), (6, 9)]]
    assert_close(np.concatenate(parts), whole(x=rows)["out"])
    with pytest.raises(oc.InputError, match="needs causal=True"):
        nn.multi_head_attention(x, "a", 2, 8, cache=cache)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "rope"),
    [
        ("Llama", {"rope_type": "linear", "factor": 3.0}),
        ("Llama", {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}),
        ("Qwen2", {"rope_type": "default"}),
        ("Mistral", {"rope_type": "default"}),
    ],
)
def test_each_kind_of_folder_gives_the_logits_of_transformers(kind, rope):
    import transformers

    rope = (
        rope | {"rope_theta": 900.0} | ({"original_max_position_embeddings": 64} if "low_freq_factor" in rope else {})
    )
    sizes = {key: value for key, value in runpy.run_path(MODEL)["SMALL"].items() if key != "model_type"}
    peer = getattr(transformers, f"{kind}ForCausalLM")(
        getattr(transformers, f"{kind}Config")(**sizes, rope_parameters=rope)
    )
    for weight in peer.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    peer.save_pretrained("model", max_shard_size="200KB")
    expected = peer(torch.arange(100)[None]).logits[0, -1].detach().numpy()
    assert_close(oc.compile(MODEL, define={"folder": "model"})(tokens=range(100), start=0)["logits"], expected, 1e-4)


@pytest.mark.slow
def test_the_manuals_chat_answers_and_its_logits_are_near_those_of_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    Path("fixtures").symlink_to(FIXTURES)
    session, *_ = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/guides/generation.md").read_text(), re.S | re.M)
    assert "Paris" in shell(session).stdout
    tokens = AutoTokenizer.from_pretrained("smol")("The capital of France is").input_ids
    expected = AutoModelForCausalLM.from_pretrained("smol", dtype=torch.float32)(torch.tensor([tokens])).logits[0, -1]
    got = oc.load("smol.ocir")(tokens=tokens, start=0)["logits"]
    assert relative_error(got, expected.detach().numpy()) < 0.1
    assert got.argmax() == expected.argmax()


def test_an_exported_library_gives_the_same_bits_and_keeps_its_cache():
    keys = {"precision.storage": "int4", "precision.compute": "native"}
    library, program = exported(MODEL, keys)
    with library.context() as context:
        for start, tokens in [(0, [5, 6, 7]), (3, [9]), (4, [200])]:
            given = {"tokens": np.array(tokens), "start": np.array(start)}
            assert_same_bits(context.run(given), program(**given))


def test_queries_keys_and_values_share_one_quantized_copy_of_their_input():
    keys = {"precision_storage": "int4", "precision_compute": "native", "cpu_target": "znver4"}
    model = runpy.run_path(MODEL)
    # With fewer heads, these weights would be too small to quantize.
    model["SMALL"]["num_key_value_heads"] = 3
    block = stages(model["main"](), {"length": [1]}, **keys)[0][-1].program.entries[-1]
    products = [nest.stage for _, nest in block.nests() if nest.stage.dot and nest.stage.dot.quads]
    assert len(products) == 15
    assert len({load.tensor for stage in products[:3] for load in stage.loads if str(load.dtype) == "i8"}) == 1
