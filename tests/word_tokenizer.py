"""Tokenizers of the tiny models' vocabulary."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.tiny import VOCAB


def word_tokenizer(**options):
    """In SentencePiece's style: a word carries its space, and the rest falls back to bytes."""
    pieces = ["<pad>", "<s>", "</s>", "<unk>", "▁Hello", "▁world", "▁say", "▁'", "maybe", "▁", *"abcdef"]
    pieces += [f"<0x{byte:02X}>" for byte in sorted(set("é🙂".encode()))]
    pieces += [f"▁w{n}" for n in range(len(pieces), VOCAB)]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    template = "{% for message in messages %}{{ message.content }} {% endfor %}say"
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, padding_side="left", **specials, **options
    )
