"""A call of one of stock's decoding loops, and the decision whether the engine takes it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hf_paged.decoding.grammar.matching import Grammar
from hf_paged.engine.engine import Engine
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.models.errors import Unsupported
from hf_paged.patching.assistant import find_assistant
from hf_paged.patching.overrides import Overrides, listed
from hf_paged.patching.padded_call import PaddedCall
from hf_paged.patching.request_builder import RequestBuilder
from hf_paged.patching.vetting import check_criteria, vet_processors


@dataclass
class LoopCall:
    """All that stock `generate()` has prepared."""

    model: Any
    loop: str  # The name of the method that stock has chosen.
    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    arguments: dict[str, Any]
    grammars: list[Grammar | None]  # One for each prompt, or none at all.

    def plan(self, engine: Engine, earlier: ModelSnapshot | None = None) -> tuple[ModelSnapshot, PaddedCall]:
        """Runs no step. Raises `Unsupported` if stock must take the call."""
        overrides = Overrides(self.model)
        check_loop(self.loop, self.config, overrides)
        if overrides.in_preparation:
            self._check_repeats(overrides)
        processors = vet_processors(self.processors, overrides)
        check_criteria(self.criteria)
        snapshot = engine.snapshot(earlier)
        assistant, width = find_assistant(engine, snapshot, self.config, self.arguments), self.input_ids.shape[1]
        builder = RequestBuilder(snapshot, self.config, processors, self.criteria, width, assistant=assistant)
        return snapshot, PaddedCall(engine, builder, self.input_ids, self.arguments, self.grammars)

    def _check_repeats(self, overrides: Overrides) -> None:
        """Stock repeats each prompt for its beams or samples, and the engine reads only the first of those rows."""
        repeats = max(self.config.num_beams, self.config.num_return_sequences)
        for rows in (self.input_ids, self.arguments.get("attention_mask"), self.arguments.get("inputs_embeds")):
            if rows is not None and not rows[::repeats].repeat_interleave(repeats, dim=0).equal(rows):
                raise Unsupported(
                    f"with the model's own {listed(overrides.in_preparation)}, a prompt's beams or samples start from "
                    "different rows; pass those rows as prompts of their own"
                )


def check_loop(loop: str, config: Any, overrides: Overrides) -> None:
    """The engine chooses how to decode by the config's fields, so they must agree with the loop that stock chose."""
    overrides.check(loop)
    skips_lookup = loop == "_sample" and config.prompt_lookup_num_tokens is not None
    if (loop == "_beam_search") != (config.num_beams > 1) or skips_lookup:
        raise Unsupported(
            f"{type(config).__name__} chooses a decoding mode that its fields do not imply; use a GenerationConfig"
        )
