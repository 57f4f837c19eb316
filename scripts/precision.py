"""Measures what narrow storage buys: a matrix-vector product far larger than the caches, and GPT-2's generation.

Every engine's result is checked first, and then their rounds are interleaved. It prints Markdown tables.
Generation needs `pip install torch transformers gguf`, and the folder of llama.cpp's programs.
"""

import argparse
import json
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
from race.harness import PAUSE_SECONDS
from race.tables import print_table, ratio_text

import ocannlc as oc
from ocannlc.bench.timing import in_turns, median_seconds, seconds_of
from ocannlc.check.comparison import Tolerance, check_outputs
from ocannlc.formats.targets.host import usable_cores

GPT2 = Path(__file__).parent.parent / "fixtures" / "gpt2"
PUBLISHED = "openai-community/gpt2"
PROMPT = "The best thing about a compiler is"
LONGEST_ROUND_SECONDS = 4

Generator = Callable[[], Iterator[int]]


def compiled(model: object, kind: str, threads: int, **options: Any) -> oc.Program:
    settings = {"precision.storage": "source" if kind == "f32" else kind, "threads": threads}
    return oc.compile(model, set=settings, **options)


def matrix_vector(size: int, threads: int, rounds: int) -> None:
    draw = np.random.default_rng(0)
    matrix, x = draw.standard_normal((size, size), np.float32), draw.standard_normal(size, np.float32)
    model, timers, sizes = oc.param("w", 0.0, output=size) @ oc.input("x", size), {}, {}
    for kind, itemsize in {"f32": 4, "bf16": 2, "f16": 2, "e4m3": 1, "e5m2": 1}.items():
        program = compiled(model, kind, threads)
        program.weights["w"] = matrix
        wanted = program.weights["w"].astype(np.float32) @ x
        check_outputs(program(x=x), {"out": wanted}, Tolerance())
        timers[kind], sizes[kind] = partial(median_seconds, partial(program, x=x), 0, 15), size * size * itemsize
    seconds, rows = in_turns(timers, rounds, PAUSE_SECONDS), []
    for kind, taken in seconds.items():
        ms = 1e3 * median(taken)
        rows.append([kind, f"{ms:.2f}", f"{sizes[kind] / ms / 1e6:.1f}", ratio_text(seconds["f32"], taken)])
    print_table([f"{size}² matrix by a vector", "ms", "GB/s", "Gain over f32"], rows)


def ours(folder: Path, kind: str, threads: int, prompt: list[int]) -> Generator:
    weights = {"weights": str(folder / "model.safetensors")}
    program = compiled(GPT2 / "model.py", kind, threads, define=weights, dims={"length": [1, 32]})
    return partial(runpy.run_path(str(GPT2 / "generate.py"))["continuation"], program, prompt)


def pytorch(folder: Path, kind: str, threads: int, prompt: list[int]) -> Generator:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    dtype = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}[kind]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()

    def continuation() -> Iterator[int]:
        pending, cache = prompt, None
        while True:
            with torch.inference_mode():
                result = model(torch.tensor([pending]), past_key_values=cache, use_cache=True)
            pending, cache = [int(result.logits[0, -1].argmax())], result.past_key_values
            yield pending[0]

    return continuation


def seconds_per_token(generator: Generator, count: int) -> float:
    """The prompt is not timed. An engine that is very slow writes fewer tokens."""
    next(tokens := generator())
    seconds: list[float] = []
    while len(seconds) < count and sum(seconds) < LONGEST_ROUND_SECONDS:
        seconds.append(seconds_of(partial(next, tokens)))
    return mean(seconds)


def write_gguf(folder: Path, kind: str, path: Path) -> None:
    """Matrices have the type asked for. Vectors and positions are f32, as llama.cpp requires."""
    import gguf
    from safetensors.numpy import load_file

    config, words = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    writer, vocabulary = gguf.GGUFWriter(path, "gpt2"), words["model"]["vocab"]
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in words["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for name, array in load_file(folder / "model.safetensors").items():
        if name.endswith(".attn.bias"):  # The causal mask.
            continue
        stored = gguf.GGMLQuantizationType[kind.upper() if array.ndim == 2 and name != "wpe.weight" else "F32"]
        cells = gguf.quantize(np.ascontiguousarray(array.T if name.startswith("h.") else array), stored)
        writer.add_tensor(names.get_name(f"transformer.{name}", (".weight", ".bias")), cells, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_output(program: Path, model: Path, threads: int, *options: object) -> subprocess.CompletedProcess[str]:
    """Runs a program of llama.cpp. Its cache is f16, as by default, whatever its weights are."""
    command = list(map(str, [program, "-m", model, "-t", threads, "-ngl", 0, *options]))
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{program.name} failed:\n{done.stderr[-2000:]}")
    return done


def llama_seconds_per_token(programs: Path, model: Path, threads: int, depth: int, count: int) -> float:
    """The better of its two ways to attend, by its own clock, which leaves out choosing a token."""
    options = "-p", 0, "-d", depth, "-n", count, "-fa", "0,1", "-r", 1, "-o", "json"
    rows = json.loads(llama_output(programs / "llama-bench", model, threads, *options).stdout)
    return 1 / max(float(row["avg_ts"]) for row in rows)


def shared_start(tokens: list[int], wanted: list[int]) -> int:
    return next((n for n, token in enumerate(tokens) if token != wanted[n]), len(tokens))


def generation(folder: Path, llama: Path, scratch: Path, count: int, threads: int, rounds: int) -> None:
    from tokenizers import Tokenizer

    tokenizer, kinds = Tokenizer.from_file(str(folder / "tokenizer.json")), ("f32", "bf16", "f16")
    prompt, timers, written = tokenizer.encode(PROMPT).ids, {}, {}
    for engine, make, own in (("ocannlc", ours, (*kinds, "e4m3")), ("PyTorch", pytorch, kinds)):
        for kind in own:
            generator = make(folder, kind, threads, prompt)
            written[engine, kind] = list(islice(generator(), count))
            timers[engine, kind] = partial(seconds_per_token, generator, count)
    for kind in kinds:
        write_gguf(folder, kind, model := scratch / f"{kind}.gguf")
        # The line ends that it adds to its text could merge with the last token, so it writes two more.
        greedy = "-p", PROMPT, "-n", count + 2, "--temp", 0, "--no-display-prompt", "-no-cnv"
        done = llama_output(llama / "llama-completion", model, threads, *greedy)
        written["llama.cpp", kind] = tokenizer.encode(done.stdout).ids[:count]
        timers["llama.cpp", kind] = partial(llama_seconds_per_token, llama, model, threads, len(prompt), count)
    # Greedy texts part for good at the first near tie, so only the start of a narrow one can be required.
    agreed = {key: shared_start(tokens, written["PyTorch", "f32"]) for key, tokens in written.items()}
    if wrong := [key for key, length in agreed.items() if length < (count if key == ("ocannlc", "f32") else 1)]:
        sys.exit(f"these do not write what PyTorch does in f32: {wrong}")
    seconds = in_turns(timers, rounds, PAUSE_SECONDS)
    rows = [
        [engine, kind, f"{1 / median(taken):.1f}", ratio_text(seconds[engine, "f32"], taken), agreed[engine, kind]]
        for (engine, kind), taken in seconds.items()
    ]
    print_table(["GPT-2", "Storage", "Tokens a second", "Gain over its f32", f"Of {count} tokens, as in f32"], rows)
    # A portable build uses none of the processor's vector extensions, and is then no fair peer.
    print("The features of this llama.cpp:", *re.findall(r"\| (CPU : .*)", done.stderr)[:1] or ["not reported"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["product", "generation"])
    parser.add_argument("--llama", type=Path, help="the folder of llama-bench and llama-completion")
    parser.add_argument("--gpt2", type=Path, help=f"a copy of {PUBLISHED}; the default is to download it")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--size", type=int, default=16384, help="the matrix's rows and columns")
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    if options.only != "product" and options.llama is None:
        parser.error("give --llama, or --only product")
    if options.only != "generation":
        matrix_vector(options.size, options.threads, options.rounds)
    if options.only != "product":
        from huggingface_hub import snapshot_download

        files = ["config.json", "model.safetensors", "tokenizer.json"]
        folder = options.gpt2 or Path(snapshot_download(PUBLISHED, allow_patterns=files))
        with tempfile.TemporaryDirectory() as scratch:
            generation(folder, options.llama, Path(scratch), options.tokens, options.threads, options.rounds)


if __name__ == "__main__":
    main()
