"""A tiny random model with a byte-level tokenizer, so that its text has merged tokens and split characters."""

import json
import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.cli.tiny_checkpoint import CHAT_TEMPLATE
from tests.tiny import stock_model, stock_rows

_WORDS = ("Hello", "Ġworld", "Ġthe", "Ġend", "END.", '"}}')
CONTEXT = 1024


def byte_tokenizer():
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [(word[:size], word[size]) for word in _WORDS for size in range(1, len(word))]
    tokens += ["".join(pair) for pair in merges]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.decoder = decoders.ByteLevel()
    template = CHAT_TEMPLATE.replace("'assistant')", "'assistant', 'tool')")
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=template
    )


TOKENIZER = byte_tokenizer()


def byte_model(shape="llama-gqa", **overrides):
    return stock_model(shape, **{"vocab_size": len(TOKENIZER), "max_position_embeddings": CONTEXT} | overrides)


def save_byte_model(folder):
    byte_model().save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


def stock_ids(stock, prompt, **settings):
    return stock_rows(stock, TOKENIZER(prompt).input_ids if isinstance(prompt, str) else prompt, **settings)[0]


def stock_text(stock, prompt, **settings):
    return TOKENIZER.decode(stock_ids(stock, prompt, **settings), skip_special_tokens=True)


def saying(text):
    """A grammar that makes any model say this, and then EOS."""
    return {"type": "regex", "value": re.sub(r"([.*+?(){}\[\]|\\^$])", r"\\\1", text)}


def events_of(response):
    """The JSON of each server-sent event. `[DONE]` stays a string."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "text/event-stream"
    assert response.text.isascii()
    *blocks, rest = response.text.split("\n\n")
    assert rest == ""
    texts = [block.removeprefix("data: ") for block in blocks if block != ":"]
    return [text if text == "[DONE]" else json.loads(text) for text in texts]
