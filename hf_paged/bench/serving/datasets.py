"""Requests from the user's own ShareGPT or Alpaca file."""

import json
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from hf_paged.bench.serving.errors import SetupError
from hf_paged.bench.serving.workloads import CHAT_TOKENS, Exchange, Workload
from hf_paged.text_files import decode_text

Conversation = list[tuple[str, str]]  # Each round's question and answer.

_MAX_CONVERSATIONS = 5000  # Tokenizing all of ShareGPT takes minutes, and would change no figure.
_ASKERS, _ANSWERERS = ("human", "user"), ("gpt", "assistant", "chatgpt", "bard", "bing")
_SPEAKERS = (*_ASKERS, *_ANSWERERS, "system", "developer", "tool", "function", "function_call", "observation")
_BETWEEN_VALUES = re.compile(r"\s*")
_FORMATS = (
    'ShareGPT\'s {"conversations": [{"from", "value"}, ...]} or Alpaca\'s {"instruction", "input", "output"}, '
    "as a JSON list or one a line"
)


def read_json_values(path: Path) -> list[Any]:
    """The values of a JSON or JSON Lines file, in UTF-8 or UTF-16."""
    try:
        text = decode_text(path.read_bytes())
        values, decoder, end = [], json.JSONDecoder(), 0
        while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
            value, end = decoder.raw_decode(text, gap.end())
            values.append(value)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    except json.JSONDecodeError as error:
        raise SetupError(f"{path} is not JSON at line {error.lineno}, column {error.colno}; fix it there") from error
    return values


def read_conversations(path: Path) -> list[Conversation]:
    records = [record for value in read_json_values(path) for record in (value if isinstance(value, list) else [value])]
    conversations = []
    for number, record in enumerate(records, start=1):
        try:
            rounds = [(asked, answer) for asked, answer in _rounds(record) if asked.strip() and answer.strip()]
        except (KeyError, TypeError, AttributeError) as error:
            raise SetupError(f"record {number} of {path} has the wrong fields; expected {_FORMATS}") from error
        except SetupError as error:
            raise SetupError(f"record {number} of {path} {error}") from None
        if rounds:
            conversations.append(rounds)
    if not conversations:
        raise SetupError(f"{path} has no prompt with an answer; expected {_FORMATS}")
    return conversations


def _rounds(record: dict[str, Any]) -> Conversation:
    if "instruction" in record:
        return [("\n\n".join(filter(None, [record["instruction"], record.get("input")])), record["output"] or "")]
    turns = [
        (_speaker(turn["from"]), turn["value"]) if "from" in turn else (_speaker(turn["role"]), turn["content"])
        for turn in record["messages" if "messages" in record else "conversations"]
    ]
    return [
        (asked or "", answer or "")
        for (asker, asked), (answerer, answer) in pairwise(turns)
        if asker in _ASKERS and answerer in _ANSWERERS
    ]


def _speaker(name: str) -> str:
    if (speaker := name.strip().lower()) not in _SPEAKERS:
        raise SetupError(f"has a turn from {name!r}; name the speakers human and gpt, or user and assistant")
    return speaker


def with_conversations(
    workload: Workload, conversations: list[Conversation], tokenizer: Any, max_length: int, seed: int
) -> tuple[Workload, int]:
    """The workload with a request for each round, and how many rounds were left out as too long."""
    if len(conversations) > _MAX_CONVERSATIONS:
        conversations = Random(seed).sample(conversations, _MAX_CONVERSATIONS)
    texts = [text for conversation in conversations for pair in conversation for text in pair]
    # JSON can spell half a surrogate pair, which a tokenizer refuses.
    texts = [text.encode(errors="replace").decode() for text in texts]
    encoded = iter(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
    exchanges = []
    for conversation in conversations:
        history: list[int] = []
        for _ in conversation:
            prompt, answer = next(encoded), next(encoded)
            if workload.is_chat:
                prompt = (history + prompt)[-CHAT_TOKENS:]
                history, answer = prompt + answer, answer[:CHAT_TOKENS]
            if prompt and answer:
                exchanges.append(Exchange(len(prompt), len(answer), prompt))
    room = max_length - workload.prefix_len
    kept = tuple(exchange for exchange in exchanges if exchange.prompt_len + exchange.output_len <= room)
    if not kept:
        raise SetupError(f"no request of the dataset fits in {max_length} tokens; raise --max-length")
    mean_prompt, mean_output = fmean(each.prompt_len for each in kept), fmean(each.output_len for each in kept)
    return replace(workload, mean_prompt=mean_prompt, mean_output=mean_output, recorded=kept), len(exchanges) - len(
        kept
    )
