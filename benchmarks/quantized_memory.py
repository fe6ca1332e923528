"""The peak memory of a model shaped like LLaMA 3 8B at four bits: `python -m benchmarks.quantized_memory`.

It writes 16 GB of random bfloat16 weights to a temporary folder. A new process loads them and generates.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import hf_paged

SHAPE = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}


def write_checkpoint(folder: Path, num_layers: int) -> None:
    """A file for each tensor. All are cut from the same random numbers, which are slow to draw."""
    config = transformers.LlamaConfig(**SHAPE, num_key_value_heads=8, num_hidden_layers=num_layers, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        empties = transformers.LlamaForCausalLM(config).state_dict()
    noise = (0.02 * torch.randn(10_000_019, generator=torch.Generator().manual_seed(0))).bfloat16()
    numbers = noise.repeat(2 + max(x.numel() for x in empties.values()) // len(noise))
    files = {name: f"model-{index:05}-of-{len(empties):05}.safetensors" for index, name in enumerate(empties, 1)}
    for index, (name, empty) in enumerate(empties.items()):
        weight = numbers[index * 1009 :][: empty.numel()].view(empty.shape)
        save_file({name: weight if empty.dim() == 2 else weight + 1}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def load_and_generate(folder: Path, scheme: str) -> None:
    start = time.process_time()
    model = hf_paged.AutoModelForCausalLM.from_pretrained(folder, quantize=scheme)
    print(f"weights: {model.get_memory_footprint() / 1e9:.2f} GB", flush=True)
    _report("loading", start)
    start = time.process_time()
    (result,) = model.engine.generate([hf_paged.Request(list(range(10, 26)), max_new_tokens=8, min_new_tokens=8)])
    _report(f"the first {len(result.outputs[0].token_ids)} tokens", start)


def _report(work: str, start: float) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts kibibytes.
    print(f"after {work}: a peak of {peak / 1e9:.2f} GB, in {time.process_time() - start:.0f} s of CPU", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--scheme", default="int4")
    given = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        # A child starts with its parent's peak, so the parent does nothing itself.
        for work, argument in ((write_checkpoint, given.layers), (load_and_generate, given.scheme)):
            (process := context.Process(target=work, args=(Path(folder), argument))).start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
