"""The fields that a row gains."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_paged.engine.request import Output, Result

ADDED = ("generated_text", "finish_reason", "generated_tokens", "beam_score", "prompt_tokens", "generated_sequences")
ADDED_TO_BATCH_ROW = ("response", "error")


@dataclass(frozen=True)
class Answer:
    fields: dict[str, Any]
    num_prompt_tokens: int
    num_new_tokens: int


def answer_of(result: "Result", num_prompt_tokens: int) -> Answer:
    sequences = [_sequence_fields(output) for output in result.outputs]
    fields = sequences[0] | {"prompt_tokens": num_prompt_tokens}
    if len(sequences) > 1:
        fields["generated_sequences"] = sequences
    return Answer(fields, num_prompt_tokens, sum(len(output.token_ids) for output in result.outputs))


def added_columns(has_beams: bool, has_several: bool) -> list[str]:
    is_added = {"beam_score": has_beams, "generated_sequences": has_several}
    return [name for name in ADDED if is_added.get(name, True)]


def _sequence_fields(output: "Output") -> dict[str, Any]:
    fields = {
        "generated_text": output.text,
        "finish_reason": output.finish_reason,
        "generated_tokens": len(output.token_ids),
    }
    return fields if output.score is None else {**fields, "beam_score": output.score}
