"""The server's settings, under the names of TGI's launcher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite

_LEAST = {
    "max_concurrent_requests": 1,
    "max_best_of": 1,
    "max_n": 1,
    "max_num_beams": 1,
    "max_stop_sequences": 0,
    "max_top_n_tokens": 0,
    "max_client_batch_size": 1,
    "max_input_tokens": 1,
    "max_total_tokens": 2,
    "validation_workers": 1,
    "payload_limit": 1,
    "speculate": 0,
}


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    model_id: str | None = None  # The name to report. By default, the one that the model was loaded by.
    model_sha: str | None = None
    api_key: str | None = field(default=None, repr=False)
    cors_allow_origin: Sequence[str] = ("*",)
    payload_limit: int = 2_000_000
    max_concurrent_requests: int = 128
    max_best_of: int = 2
    max_n: int = 8
    max_num_beams: int = 8
    max_stop_sequences: int = 4
    max_top_n_tokens: int = 5
    max_client_batch_size: int = 4
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    validation_workers: int = 2
    disable_grammar_support: bool = False
    speculate: int = 0
    watermark_gamma: float = 0.5
    watermark_delta: float = 2.0
    compute_type: str | None = None
    # The names that clients use for adapters, each with the one that it is loaded under. By default they are the same.
    lora_adapters: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is None and name in ("max_input_tokens", "max_total_tokens"):
                continue
            if type(value) is not int or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
        if self.max_input_tokens and self.max_total_tokens and self.max_input_tokens >= self.max_total_tokens:
            raise ValueError(
                f"max_input_tokens ({self.max_input_tokens}) must be below max_total_tokens ({self.max_total_tokens})"
            )
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise ValueError("api_key is empty or has space around it; give a key, or none for an open server")
        if isinstance(self.cors_allow_origin, str):
            raise ValueError(f"cors_allow_origin must be a list, such as [{self.cors_allow_origin!r}]")
        if not isinstance(self.lora_adapters, Mapping | None):
            raise ValueError("lora_adapters must map the names that clients use to those of the loaded adapters")
        if not 0 < self.watermark_gamma < 1:
            raise ValueError(f"watermark_gamma must lie between 0 and 1, not {self.watermark_gamma}")
        if not isfinite(self.watermark_delta):
            raise ValueError(f"watermark_delta must be finite, not {self.watermark_delta}")
