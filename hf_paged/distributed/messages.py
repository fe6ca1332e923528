"""What rank 0 tells the other ranks, as MessagePack."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from hf_paged.decoding.sampling_params import FinishReason
from hf_paged.decoding.scoring import Top
from hf_paged.models.model_input import ModelInput
from hf_paged.scheduling.output import Counters


class RowReport(msgspec.Struct, array_like=True):
    """What is new in one output row."""

    token_ids: list[int]
    logprobs: list[float]
    top: list[list[tuple[int, float]]]
    finish_reason: FinishReason | None
    score: float | None
    beam_indices: list[int]


class Report(msgspec.Struct, array_like=True):
    """What is new in one request. All ranks number their requests in the order of submission."""

    number: int
    signature: int
    num_steps: int
    is_done: bool
    rows: list[RowReport]
    token_scores: tuple[list[float], list[Top]] | None = None
    scores: list[Tensor] = []
    logits: list[Tensor] = []
    error: tuple[str, str] | None = None  # Its class's name and its message.


class Message(msgspec.Struct, array_like=True):
    counters: Counters
    blocks_used: int
    num_blocks: int  # How many blocks rank 0's cache holds, before the step.
    has_swapped: bool
    runner_id: int
    reports: list[Report]
    step: ModelInput | None


def _encode_tensor(tensor: Tensor) -> tuple[str, tuple[int, ...], bytes]:
    data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data


def _decode_tensor(_: type, encoded: Any) -> Tensor:
    dtype, shape, data = encoded
    return torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).view(shape)


encode = msgspec.msgpack.Encoder(enc_hook=_encode_tensor).encode
decode = msgspec.msgpack.Decoder(Message, dec_hook=_decode_tensor).decode
