"""The choice of tokens from a step's logits: our kernel beside the same in torch's operations."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu_report.cases import Case
from hf_paged.decoding.choice import TokenQuery, choose
from hf_paged.decoding.device_choice import pick, pick_table
from hf_paged.decoding.sampling_params import SamplingParams
from hf_paged.ops.cuda import CudaOps
from hf_paged.ops.reference import ReferenceOps

# With the logits' standard deviation. At 1 a nucleus has most of the vocabulary, and at 5 a few dozen tokens.
_SETTINGS = (
    ("greedy", None, 5),
    ("temperature", SamplingParams(temperature=0.7), 5),
    ("top-k and top-p", SamplingParams(top_k=50, top_p=0.9), 5),
    ("top-p", SamplingParams(top_p=0.9), 5),
    ("top-p, flat", SamplingParams(top_p=0.9), 1),
)


def picking_cases(ops: CudaOps, is_tiny: bool) -> Iterator[Case]:
    """Torch's time includes its wait for the tokens, which ours leaves on the card."""
    vocab_size, nums_rows = (100, (2,)) if is_tiny else (151936, (1, 256))
    for num_rows in nums_rows:
        for name, sampling, spread in _SETTINGS:
            logits = (spread * torch.randn(num_rows, vocab_size, device="cuda")).bfloat16().float()
            queries = [TokenQuery(sampling=sampling, uniform=(row + 0.5) / num_rows) for row in range(num_rows)]
            table = torch.tensor(pick_table(queries, vocab_size), dtype=torch.int32, device="cuda")
            ours, torchs = partial(pick, ops, logits, table), partial(choose, ReferenceOps(), logits, queries)
            yield Case(f"{name}, {num_rows} rows", ours, torchs, logits.nbytes)
