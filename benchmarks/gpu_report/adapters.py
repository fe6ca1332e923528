"""LoRA's kernels beside a loop over the adapters, on the query, key and value of an 8B model."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu_report.cases import Case, model_dtype
from hf_paged.ops.cuda import CudaOps
from hf_paged.ops.operands import AdapterBatch, Adapters, Linear, LowRank
from hf_paged.ops.reference import ReferenceOps

# Tokens, adapters and rank.
_STEPS = (
    (1, 1, 16),
    (64, 8, 16),
    (256, 8, 16),
    (256, 1, 64),
    (4096, 1, 16),
    (4096, 1, 32),
    (4096, 8, 16),
    (4096, 8, 64),
)


def adapter_cases(ops: CudaOps, is_tiny: bool) -> Iterator[Case]:
    """The adapters are float32, as PEFT loads them."""
    width = 32 if is_tiny else 4096
    widths = [width, width // 4, width // 4]
    for num_tokens, num_adapters, rank in ((3, 2, 4),) if is_tiny else _STEPS:
        names = [str(index) for index in range(num_adapters)]
        linears = [_adapted(size, width, rank, names) for size in widths]
        hidden, output = (torch.randn(num_tokens, x, dtype=model_dtype(), device="cuda") for x in (width, sum(widths)))
        choices = torch.arange(num_tokens, dtype=torch.int32, device="cuda") % num_adapters
        arguments = output.split(widths, dim=1), hidden, linears, AdapterBatch(names, choices if names[1:] else None)
        ours, torchs = (partial(backend.add_adapters, *arguments) for backend in (ops, ReferenceOps()))
        num_bytes = hidden.nbytes + 2 * output.nbytes + 4 * num_adapters * rank * (3 * width + sum(widths))
        yield Case(f"{num_adapters} LoRAs of rank {rank}, {num_tokens} tokens", ours, torchs, num_bytes)


def _adapted(out_features: int, in_features: int, rank: int, names: list[str]) -> Linear:
    def factor(*shape: int) -> Linear:
        return Linear(torch.randn(shape, device="cuda") / shape[1], None)

    terms = Adapters({name: (LowRank(factor(rank, in_features), factor(out_features, rank), 2.0),) for name in names})
    return Linear(torch.empty(out_features, in_features, dtype=model_dtype(), device="cuda"), None, terms)
