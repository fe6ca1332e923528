"""The pick kernel's part of the first-use check: a few draws whose answers lie well clear of any rounding."""

from array import array
from math import inf

import torch

from hf_paged.ops.cuda.backend import CudaOps
from hf_paged.ops.cuda.pick_table import BEST_WITH_LOGPROB, DRAW, NO_EDITS, SETTINGS

_VOCAB_SIZE = 17001  # Enough for the largest thread block. Every row but the first is unaligned.
_TEMPERATURE = 0.5
# Top-k or 0, and how many tokens top-p leaves of those.
_DRAWS = ((0, 3000), (40, 12))


def pick_error(ops: CudaOps, device: torch.device) -> float:
    """The largest error of a log-probability, as a share of it, or infinity for a wrong token."""
    row = torch.randn(_VOCAB_SIZE, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    ranked, order = row.double().sort(descending=True)
    settings = [SETTINGS.pack(BEST_WITH_LOGPROB, 0, 0.0, 1.0, 1.0, 0.0)]
    token_ids, logprobs = [int(order[0])], [float(ranked.log_softmax(0)[0])]
    for top_k, num_kept in _DRAWS:
        before = (ranked[: top_k or None] / _TEMPERATURE).softmax(0)
        top_p = float(before[:num_kept].sum() - before[num_kept - 1] / 2)
        # The draw aims at the middle of the third likeliest token's share.
        shares, drawn = before[:num_kept] / before[:num_kept].sum(), 2
        uniform = float(shares[order[:num_kept] < order[drawn]].sum() + shares[drawn] / 2)
        settings.append(SETTINGS.pack(DRAW, top_k, uniform, _TEMPERATURE, top_p, 0.0))
        token_ids.append(int(order[drawn]))
        logprobs.append(float(shares[drawn].log()))
    table = torch.frombuffer(array("i", b"".join(each + NO_EDITS for each in settings)), dtype=torch.int32)
    picks = ops.pick(row.repeat(len(settings), 1).to(device), table.to(device, copy=True), None).cpu()
    if picks[:, 0].tolist() != token_ids:
        return inf
    expected = torch.tensor(logprobs, dtype=torch.float64, device="cpu")
    return float((picks.view(torch.float32)[:, 1] / expected - 1).abs().max())
