"""The fields of OpenAI's API and of vLLM's that would change an answer, and that the server cannot honour."""

from collections.abc import Mapping
from typing import Any

from hf_paged.server.errors import invalid

_EMPTY: tuple[Any, ...] = ("", [], {})
_LEAVE_OUT = "leave it out"
# Each has the values that ask for nothing, beside null, and a remedy.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "audio": (_EMPTY, "the model writes only text"),
    "modalities": ((["text"], []), "the model writes only text"),
    "moderation": (_EMPTY, _LEAVE_OUT),
    "verbosity": (("medium",), "ask for the length in a message"),
    "web_search_options": ((), "offer a search among the `tools`"),
    "allowed_token_ids": (_EMPTY, "use `guided_choice` or `logit_bias`"),
    "bad_words": (_EMPTY, "use `logit_bias`"),
    "cache_salt": (_EMPTY, "start the server with --prefix-caching false"),
    "chat_template": (_EMPTY, "start the server with --tokenizer-config-path"),
    "early_stopping": ((False,), _LEAVE_OUT),
    "guided_grammar": (_EMPTY, "use a regular expression or a JSON schema"),
    "guided_whitespace_pattern": ((), "JSON comes on one line"),
    "include_reasoning": ((True,), "turn reasoning off with `chat_template_kwargs`"),
    "kv_transfer_params": (_EMPTY, _LEAVE_OUT),
    "logits_processors": (_EMPTY, _LEAVE_OUT),
    "logprob_token_ids": (_EMPTY, "use `logprobs`"),
    "mm_processor_kwargs": (_EMPTY, "the model reads only text"),
    "prompt_embeds": (_EMPTY, "send a `prompt`"),
    "prompt_logprobs": ((), "use `echo` with `logprobs` on /v1/completions"),
    "repetition_detection": (_EMPTY, "use `repetition_penalty`"),
    "return_token_ids": ((False,), "/generate gives ids with `details`"),
    "return_tokens_as_token_ids": ((False,), "/generate gives ids with `details`"),
    "skip_special_tokens": ((True,), "`logprobs` lists special tokens too"),
    "structural_tag": (_EMPTY, "use `tools`"),
    "thinking_token_budget": ((), "use `max_tokens`"),
    "truncation_side": (("left",), "a prompt is cut from the left"),
    "vllm_xargs": (_EMPTY, _LEAVE_OUT),
}


def check_none_refused(body: Mapping[str, Any]) -> None:
    for name, (harmless, remedy) in _REFUSED.items():
        if (value := body.get(name)) is not None and value not in harmless:
            raise unsupported(name, remedy)


def unsupported(name: str, remedy: str = _LEAVE_OUT) -> Exception:
    return invalid(f"`{name}` is not supported; {remedy}")
