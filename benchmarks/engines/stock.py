"""transformers' own `generate()`, on padded batches that each run until their longest answer ends."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from benchmarks.engines import Generate
from benchmarks.setting import Setting, peer_dtype
from benchmarks.workloads import TOP_K, Job

_BATCH_ROWS = 32  # Beams and samples are rows too.
_PAD = 0


@contextmanager
def load(setting: Setting) -> Iterator[Generate]:
    model = AutoModelForCausalLM.from_pretrained(setting.model, dtype=peer_dtype())

    def generate(job: Job) -> int:
        decoding = {"num_beams": job.num_beams, "do_sample": False, "pad_token_id": _PAD}
        if job.num_samples > 1:
            decoding |= {"do_sample": True, "top_k": TOP_K, "num_return_sequences": job.num_samples}
        size, num_tokens = _BATCH_ROWS // (job.num_beams * job.num_samples), 0
        for first in range(0, len(job.prompts), size):
            prompts, lengths = job.prompts[first : first + size], job.output_lengths[first : first + size]
            batch = pad_sequence(list(map(torch.tensor, prompts)), True, _PAD, padding_side="left")
            sequences = model.generate(
                batch,
                attention_mask=batch != _PAD,
                min_new_tokens=max(lengths),
                max_new_tokens=max(lengths),
                **decoding,
            )
            num_steps = sequences.shape[1] - batch.shape[1]
            num_tokens += job.num_samples * sum(min(length, num_steps) for length in lengths)
        return num_tokens

    yield generate
