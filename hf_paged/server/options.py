"""What a request asks for, whichever route it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Options:
    max_new_tokens: int | None = None  # By default, as many as there is room for.
    length_name: str = "max_new_tokens"  # The name of that limit on the client's route, for error messages.
    min_new_tokens: int = 0
    truncate: int | None = None  # -1 is as many tokens as fit.
    truncate_name: str = "truncate"
    adapter: str | None = None  # By the engine's name for it.
    add_special_tokens: bool = True
    num_outputs: int = 1
    num_beams: int = 1
    length_penalty: float = 1.0

    do_sample: bool = False
    seed: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0

    repetition_penalty: float = 1.0
    share_penalty: float = 0.0  # TGI's frequency penalty.
    frequency_penalty: float = 0.0  # OpenAI's frequency penalty.
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    watermark: bool = False
    grammar: str | None = None  # In llguidance's notation.

    stop: Sequence[str] = ()
    stop_ids: Sequence[int] = ()
    ignores_eos: bool = False
    keeps_stop: bool = True
    logprobs: bool = False
    prompt_logprobs: bool = False
    top_n: int = 0
    prompt_top_n: int = 0

    @property
    def width(self) -> int:
        return max(self.num_outputs, self.num_beams)

    @property
    def num_distinct(self) -> int:
        """Greedy outputs are all the same, so one is computed and copied."""
        return self.num_outputs if self.do_sample or self.num_beams > 1 else 1
