"""What the chat route takes. `hf_paged.chat` gives the messages and the tools their meaning."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from hf_paged.server.config import ServerConfig
from hf_paged.server.errors import check_at_most, invalid
from hf_paged.server.options import Options
from hf_paged.server.routes.bodies import Body, Count, Many, Text
from hf_paged.server.routes.openai_bodies import SamplingBody
from hf_paged.server.routes.refused_fields import unsupported

_MAX_TOOLS = 128


class TextPart(Body):
    type: Literal["text"]
    text: str


class Function(Body):
    name: Annotated[Text, Field(max_length=128)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: StrictBool = False
    # The arguments of a past call. In a definition, this is TGI's name for `parameters`.
    arguments: dict[str, Any] | str | None = None


class Tool(Body):
    """A definition, a past call or a choice: OpenAI gives all three this shape."""

    type: Literal["function"] = "function"
    id: str | None = None
    function: Function


class ToolSubset(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[Many[Tool], Field(max_length=_MAX_TOOLS)]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class Message(Body):
    role: Text
    content: str | Many[TextPart] = ""
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: Many[Tool] | None = None
    tool_call_id: str | None = None
    function_call: Function | None = None


class ChatBody(SamplingBody):
    messages: Annotated[Many[Message], Field(min_length=1)]
    logprobs: StrictBool | None = None
    top_logprobs: Count = 0
    tools: Annotated[Many[Tool], Field(max_length=_MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Text | Tool | AllowedTools = "auto"
    parallel_tool_calls: StrictBool | None = None
    tool_prompt: str | None = None
    functions: Annotated[Many[Function], Field(max_length=_MAX_TOOLS)] = Field(default_factory=list)
    function_call: Text | Function | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Many[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: StrictBool | None = None
    continue_final_message: StrictBool | None = None
    add_special_tokens: StrictBool = False  # The template writes them.

    def options(self, config: ServerConfig) -> Options:
        check_at_most("top_logprobs", self.top_logprobs, config.max_top_n_tokens, "--max-top-n-tokens")
        top_n = 0 if self.logprobs is False else self.top_logprobs
        if top_n and self.use_beam_search:
            raise invalid("`top_logprobs` must be 0 with `use_beam_search`")
        if self.echo:
            raise unsupported("echo", "only /v1/completions has it")
        if self.best_of not in (None, 1, self.n) and not self.use_beam_search:
            raise unsupported("best_of", "use `n`, or /v1/completions")
        return replace(super().options(config), logprobs=bool(self.logprobs or top_n), top_n=top_n)
