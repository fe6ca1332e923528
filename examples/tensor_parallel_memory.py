"""Each rank's peak memory, and the collectives of a decode step.

python tensor_parallel_memory.py --create FOLDER    writes a random 1B model (2.3 GiB)
python tensor_parallel_memory.py FOLDER             measures one rank
torchrun --standalone --nproc-per-node 2 tensor_parallel_memory.py FOLDER
"""

import argparse
import json
import os
import resource
import sys

import torch
import transformers

from hf_paged import AutoModelForCausalLM, PagedConfig, Request

NUM_REQUESTS, PROMPT_LEN, NUM_NEW = 8, 24, 4
ONE_BILLION = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)


def create(folder):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(ONE_BILLION, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():
        parameter.data.uniform_(-0.03, 0.03)
    model.save_pretrained(folder)


def peak_host_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(folder):
    num_ranks, before = int(os.environ.get("WORLD_SIZE", 1)), peak_host_bytes()
    config = PagedConfig(frozen_weights=True)  # So that the cache is still there to be measured.
    model = AutoModelForCausalLM.from_pretrained(folder, tp_size=num_ranks, paged_config=config, device_map="auto")
    tp_group, traffic = getattr(model._paged_client, "tp_group", None), []

    def note_traffic(_, scores):
        if tp_group:
            traffic.append((tp_group.calls.copy(), tp_group.bytes.copy()))
        return scores

    settings = {"max_new_tokens": NUM_NEW, "min_new_tokens": NUM_NEW}
    model.engine.generate(
        Request(range(first, first + PROMPT_LEN), logits_processor=None if first else note_traffic, **settings)
        for first in range(NUM_REQUESTS)
    )
    report = {
        "rank": tp_group.rank if tp_group else 0,
        "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "cache_bytes": model.engine.cache.nbytes,
        "host_bytes_before_loading": before,
        "peak_host_bytes": peak_host_bytes(),
    }
    if model.device.type == "cuda":
        report["peak_gpu_bytes"] = torch.cuda.max_memory_allocated(model.device)
    if traffic:  # Processors run on rank 0.
        report["step_calls"], report["step_bytes"] = (now - then for then, now in zip(*traffic[-2:], strict=True))
    sys.stdout.write(json.dumps(report) + "\n")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder")
parser.add_argument("--create", action="store_true")
arguments = parser.parse_args()
(create if arguments.create else measure)(arguments.folder)
