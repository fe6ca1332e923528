"""What the OpenAI routes take: all that TGI's do, and what the clients of OpenAI and of vLLM send."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictFloat, StrictInt

from hf_paged.chat.constraints import format_grammar
from hf_paged.decoding.grammar import notation
from hf_paged.server.config import ServerConfig
from hf_paged.server.errors import ApiError, check_at_most, invalid
from hf_paged.server.options import Options
from hf_paged.server.routes.bodies import (
    Body,
    Count,
    Many,
    Penalty,
    Positive,
    RepetitionPenalty,
    Temperature,
    Text,
)
from hf_paged.server.routes.refused_fields import check_none_refused, unsupported

_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[StrictFloat, Field(ge=-100, le=100)]
_Share = Annotated[StrictFloat, Field(ge=0, le=1)]
_MAX_BIASES = 1024
_MAX_STOP_TOKENS = 16  # Beam search follows more candidates for each.


def _few_biases(biases: Any) -> Any:
    """Checks the number of biases before their values, so that a huge map cannot produce an error for each entry.

    TGI's clients may send an empty list for none.
    """
    if isinstance(biases, dict) and len(biases) > _MAX_BIASES:
        raise ValueError(f"it may name at most {_MAX_BIASES} tokens")
    return {} if biases == [] else biases


class StreamOptions(Body):
    include_usage: StrictBool = False
    continuous_usage_stats: StrictBool = False


class ResponseFormat(Body):
    type: Literal["text", "regex", "json", "json_object", "json_schema"]
    value: Any = None  # Where TGI's clients put the schema.
    json_schema: dict[str, Any] | None = None  # Where OpenAI's clients put it.
    schema_: Any = Field(default=None, alias="schema")  # Where llama.cpp's do.


class StructuredOutputs(Body):
    """vLLM's newer spelling of its `guided_...` fields."""

    schema_: dict[str, Any] | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Many[str] | None = None
    json_object: StrictBool = False

    @classmethod
    def check_unknown(cls, data: dict[str, Any]) -> None:
        for name in ("grammar", "structural_tag", "whitespace_pattern", "disable_additional_properties"):
            if data.get(name):
                raise unsupported(f"structured_outputs.{name}")


class SamplingBody(Body):
    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    n: Positive = 1
    best_of: Positive | None = None
    echo: StrictBool = False
    temperature: Temperature = 1.0
    top_k: Annotated[StrictInt, Field(ge=-1, lt=2**31)] = 0
    top_p: _Share = 1.0
    min_p: _Share = 0.0
    typical_p: Annotated[_Share, Field(gt=0)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    logit_bias: Annotated[dict[_TokenId, _Bias], BeforeValidator(_few_biases)] = Field(default_factory=dict)
    seed: Annotated[StrictInt, Field(ge=-(2**63), lt=2**64)] | None = None
    use_beam_search: StrictBool = False
    length_penalty: Annotated[StrictFloat, Field(ge=-10, le=10)] = 1.0
    stop: Text | Many[Text] = Field(default_factory=list)
    stop_token_ids: Annotated[Many[Count], Field(max_length=_MAX_STOP_TOKENS)] = Field(default_factory=list)
    include_stop_str_in_output: StrictBool = False
    ignore_eos: StrictBool = False
    truncate_prompt_tokens: Positive | Literal[-1] | None = None
    add_special_tokens: StrictBool = True
    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    stream: StrictBool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    @classmethod
    def check_unknown(cls, data: dict[str, Any]) -> None:
        check_none_refused(data)

    def options(self, config: ServerConfig) -> Options:
        check_at_most("n", self.n, config.max_n, "--max-n")
        if self.stream and self.stream_options.continuous_usage_stats:
            raise unsupported("stream_options.continuous_usage_stats", "use `include_usage`")
        num_beams = max(self.n, self.best_of or 1) if self.use_beam_search else 1
        check_at_most("n" if num_beams == self.n else "best_of", num_beams, config.max_num_beams, "--max-num-beams")
        return Options(
            max_new_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            length_name="max_tokens",
            min_new_tokens=self.min_tokens,
            truncate=self.truncate_prompt_tokens,
            truncate_name="truncate_prompt_tokens",
            add_special_tokens=self.add_special_tokens,
            num_outputs=self.n,
            num_beams=num_beams,
            length_penalty=self.length_penalty,
            do_sample=self.temperature > 0 and self.top_p > 0 and not self.use_beam_search,
            seed=None if self.seed is None else self.seed % 2**64,
            temperature=self.temperature,
            top_k=max(0, self.top_k),
            top_p=self.top_p,
            min_p=self.min_p,
            typical_p=self.typical_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias={int(token_id): bias for token_id, bias in self.logit_bias.items()},
            grammar=self.answer_grammar(),
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            stop_ids=self.stop_token_ids,
            keeps_stop=self.include_stop_str_in_output,
            ignores_eos=self.ignore_eos,
        )

    def answer_grammar(self) -> str | None:
        newer, form = self.structured_outputs, self.response_format
        asked = dict(form) | {"schema": form.schema_} if form and form.type != "text" else None
        grammars = {
            name: write(value, name)
            for name, value, write in (
                ("response_format", asked, format_grammar),
                ("guided_json", self.guided_json, notation.from_schema),
                ("guided_regex", self.guided_regex, notation.from_regex),
                ("guided_choice", self.guided_choice, notation.from_choices),
                ("structured_outputs.json", newer.schema_, notation.from_schema),
                ("structured_outputs.regex", newer.regex, notation.from_regex),
                ("structured_outputs.choice", newer.choice, notation.from_choices),
                (
                    "structured_outputs.json_object",
                    {"type": "object"} if newer.json_object else None,
                    notation.from_schema,
                ),
            )
            if value is not None
        }
        if len(grammars) > 1:
            raise invalid(f"`{'` and `'.join(grammars)}` cannot be combined")
        return next(iter(grammars.values()), None)


class CompletionBody(SamplingBody):
    prompt: str | Many[str] | Many[Count] | Many[Many[Count]]
    logprobs: Count | None = None
    suffix: str | None = None

    def prompts(self, config: ServerConfig) -> list[Any]:
        """Each is a text or a list of token ids."""
        prompt = self.prompt
        prompts = [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else list(prompt)
        if len(prompts) > (limit := config.max_client_batch_size):
            message = f"`prompt` may hold {limit} prompts (the server's --max-client-batch-size). Given: {len(prompts)}"
            raise ApiError(422, "batch size exceeded", message)
        if not all(prompts):
            raise invalid("`prompt` cannot be empty")
        return prompts

    def options(self, config: ServerConfig) -> Options:
        if self.suffix:
            raise ApiError(422, "suffix not supported", "`suffix` is not supported; put it in the prompt")
        check_at_most("logprobs", self.logprobs or 0, config.max_top_n_tokens, "--max-top-n-tokens")
        if self.logprobs and self.use_beam_search:
            raise invalid("`logprobs` must be 0 or null with `use_beam_search`")
        options = replace(
            super().options(config),
            logprobs=self.logprobs is not None,
            top_n=self.logprobs or 0,
            prompt_logprobs=self.echo and self.logprobs is not None,
            prompt_top_n=(self.logprobs or 0) if self.echo else 0,
        )
        if self.best_of in (None, 1, self.n) or self.use_beam_search:
            return options
        assert self.best_of
        check_at_most("best_of", self.best_of, config.max_best_of, "--max-best-of")
        if self.best_of < self.n or self.stream:
            raise invalid("`best_of` must be at least `n`, and equal to it when streaming")
        return replace(options, num_outputs=self.best_of, logprobs=True) if options.do_sample else options
