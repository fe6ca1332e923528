"""What the OpenAI routes take: all that TGI's do, and what OpenAI's own clients send."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictFloat, StrictInt

from hf_paged.server.config import ServerConfig
from hf_paged.server.errors import ApiError, check_at_most, invalid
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

_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[StrictFloat, Field(ge=-100, le=100)]
_MAX_BIASES = 1024


def _few_biases(biases: Any) -> Any:
    """Checks the number of biases before their values, so that a huge map cannot produce an error for each entry.

    TGI's clients may send an empty list for none.
    """
    if isinstance(biases, dict) and len(biases) > _MAX_BIASES:
        raise ValueError(f"it may name at most {_MAX_BIASES} tokens")
    return {} if biases == [] else biases


class StreamOptions(Body):
    include_usage: StrictBool = False


class SamplingBody(Body):
    model: str | None = None
    max_tokens: Positive | None = None
    n: Positive = 1
    temperature: Temperature = 1.0
    top_p: Annotated[StrictFloat, Field(ge=0, le=1)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    logit_bias: Annotated[dict[_TokenId, _Bias], BeforeValidator(_few_biases)] = Field(default_factory=dict)
    seed: Annotated[StrictInt, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Text | Many[Text] = Field(default_factory=list)
    stream: StrictBool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def options(self, config: ServerConfig) -> Options:
        check_at_most("n", self.n, config.max_n, "--max-n")
        return Options(
            max_new_tokens=self.max_tokens,
            length_name="max_tokens",
            num_outputs=self.n,
            do_sample=self.temperature > 0 and self.top_p > 0,
            seed=None if self.seed is None else self.seed % 2**64,
            temperature=self.temperature,
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias={int(token_id): bias for token_id, bias in self.logit_bias.items()},
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            keeps_stop=False,
        )


class CompletionBody(SamplingBody):
    prompt: str | Many[str] | Many[Count] | Many[Many[Count]]
    echo: StrictBool = False
    logprobs: Count | None = None
    best_of: Positive | None = None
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
        options = replace(
            super().options(config),
            logprobs=self.logprobs is not None,
            top_n=self.logprobs or 0,
            prompt_logprobs=self.echo and self.logprobs is not None,
        )
        if self.best_of in (None, 1, self.n):
            return options
        assert self.best_of
        check_at_most("best_of", self.best_of, config.max_best_of, "--max-best-of")
        if self.best_of < self.n or self.stream:
            raise invalid("`best_of` must be at least `n`, and equal to it when streaming")
        return replace(options, num_outputs=self.best_of, logprobs=True) if options.do_sample else options


class TextPart(Body):
    type: Literal["text"]
    text: str


class Function(Body):
    name: Annotated[Text, Field(max_length=128)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    # The arguments of a past call. In a definition, this is TGI's name for `parameters`.
    arguments: dict[str, Any] | str | None = None


class Tool(Body):
    """A definition, a past call or a choice: OpenAI gives all three this shape."""

    type: Literal["function"] = "function"
    id: str | None = None
    function: Function


class Message(Body):
    role: Text
    content: str | Many[TextPart] = ""
    name: str | None = None
    tool_calls: Many[Tool] | None = None
    tool_call_id: str | None = None


class ResponseFormat(Body):
    type: Literal["text", "regex", "json", "json_object", "json_schema"]
    value: Any = None  # Where TGI's clients put the schema.
    json_schema: dict[str, Any] | None = None  # Where OpenAI's clients put it.

    def in_notation(self) -> str | None:
        if self.type == "text":
            return None
        value = self.json_schema if self.value is None else self.value
        if value is None:
            value = {"type": "object"} if self.type == "json_object" else ()
        return Grammar(type=self.type, value=value).in_notation("response_format")


class ChatBody(SamplingBody):
    messages: Annotated[Many[Message], Field(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: StrictBool = False
    top_logprobs: Count = 0
    response_format: ResponseFormat | None = None
    tools: Annotated[Many[Tool], Field(max_length=128)] = Field(default_factory=list)
    tool_choice: Text | Tool = "auto"
    tool_prompt: str | None = None

    def options(self, config: ServerConfig) -> Options:
        check_at_most("top_logprobs", self.top_logprobs, config.max_top_n_tokens, "--max-top-n-tokens")
        return replace(
            super().options(config),
            max_new_tokens=self.max_completion_tokens or self.max_tokens,
            add_special_tokens=False,  # The template writes them.
            logprobs=self.logprobs,
            top_n=self.top_logprobs if self.logprobs else 0,
            grammar=self.response_format.in_notation() if self.response_format else None,
        )
