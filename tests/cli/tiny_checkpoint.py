"""A tiny random model with a tokenizer of its own, saved as a folder that loads with no download."""

import string

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.tiny import VOCAB, stock_model

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role not in ('system', 'user', 'assistant') %}{{ raise_exception('unknown role') }}{% endif %}"
    "[{{ message.role }}]{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def tiny_tokenizer(chat_template=CHAT_TEMPLATE):
    """A token for each character of most of ASCII. Any other reads as `?`. Like LLaMA's, it starts a text with BOS."""
    tokens = ["<pad>", "<s>", "</s>", *" \n", *string.ascii_letters, *string.digits, *string.punctuation][:VOCAB]
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def save_tiny_checkpoint(folder, shape="llama-gqa", chat_template=CHAT_TEMPLATE):
    """Returns the name to load it by. Its weights are those of `stock_model(shape)`."""
    stock_model(shape).save_pretrained(folder)
    tiny_tokenizer(chat_template).save_pretrained(folder)
    return str(folder)
