"""What TGI's own routes take."""

from typing import Annotated

from pydantic import Field, StrictBool, StrictFloat, StrictInt

from hf_paged.server.config import ServerConfig
from hf_paged.server.errors import check_at_most, invalid
from hf_paged.server.options import Options
from hf_paged.server.routes.bodies import (
    Body,
    Count,
    Grammar,
    Many,
    Penalty,
    Positive,
    RepetitionPenalty,
    Temperature,
    Text,
)

_Share = Annotated[StrictFloat, Field(gt=0, lt=1)]


class Parameters(Body):
    max_new_tokens: Positive | None = None
    do_sample: StrictBool = False
    temperature: Annotated[Temperature, Field(gt=0)] = 1.0
    top_k: Positive | None = None
    top_p: _Share | None = None
    typical_p: _Share | None = None
    repetition_penalty: RepetitionPenalty = 1.0
    frequency_penalty: Penalty = 0.0
    seed: Annotated[StrictInt, Field(ge=0, lt=2**64)] | None = None
    stop: Many[Text] = Field(default_factory=list)
    return_full_text: StrictBool | None = None
    truncate: Positive | None = None
    best_of: Positive = 1
    num_beams: Positive = 1
    details: StrictBool = False
    decoder_input_details: StrictBool = False
    top_n_tokens: Count = 0
    grammar: Grammar | None = None
    watermark: StrictBool = False
    adapter_id: str | None = None

    @property
    def has_details(self) -> bool:
        return self.details or self.decoder_input_details

    def options(self, config: ServerConfig, is_stream: bool) -> Options:
        check_at_most("best_of", self.best_of, config.max_best_of, "--max-best-of")
        check_at_most("num_beams", self.num_beams, config.max_num_beams, "--max-num-beams")
        check_at_most("top_n_tokens", self.top_n_tokens, config.max_top_n_tokens, "--max-top-n-tokens")
        do_sample = self.do_sample or self.temperature != 1 or bool(self.top_k or self.top_p or self.typical_p)
        has_rivals, has_beams = self.best_of > 1, self.num_beams > 1
        for is_broken, rule in (
            (has_rivals and not do_sample, "`best_of` above 1 needs sampling; set `do_sample`"),
            (has_rivals and self.seed is not None, "`seed` must not be set when `best_of` is above 1"),
            (has_rivals and is_stream, "`best_of` must be 1 when streaming"),
            (self.decoder_input_details and is_stream, "`decoder_input_details` must be false when streaming"),
            (has_beams and has_rivals, "`best_of` must be 1 when `num_beams` is above 1"),
            (has_beams and self.top_n_tokens, "`top_n_tokens` must be 0 when `num_beams` is above 1"),
        ):
            if is_broken:
                raise invalid(rule)
        return Options(
            max_new_tokens=self.max_new_tokens,
            truncate=self.truncate,
            num_outputs=self.best_of,
            num_beams=self.num_beams,
            do_sample=do_sample,
            seed=self.seed,
            temperature=self.temperature,
            top_k=self.top_k or 0,
            top_p=self.top_p or 1.0,
            typical_p=self.typical_p or 1.0,
            repetition_penalty=self.repetition_penalty,
            share_penalty=self.frequency_penalty,
            watermark=self.watermark,
            grammar=self.grammar.in_notation("grammar.value") if self.grammar else None,
            stop=self.stop,
            logprobs=is_stream or has_rivals or self.has_details,
            prompt_logprobs=self.decoder_input_details,
            top_n=self.top_n_tokens,
        )


class TokenizeBody(Body):
    inputs: str


class GenerateBody(Body):
    inputs: Text
    # As in TGI, a request with no `parameters` at all is sampled.
    parameters: Parameters = Field(default_factory=lambda: Parameters(do_sample=True))


class RootBody(GenerateBody):
    stream: StrictBool = False
