"""Our stop strings against stock's class, and what they read of the vocabulary."""

import itertools
import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, StopStringCriteria

import hf_paged
from hf_paged import Request
from hf_paged.decoding.token_texts import TokenTexts
from hf_paged.patching.stop_string_criteria import QuickStopStringCriteria, stop_string_criteria
from tests.tiny import assert_matches_stock, left_padded, model_pair, random_prompts, served
from tests.word_tokenizer import word_tokenizer

LETTERS = "aab é🙂\n"


def random_tokenizer(kind, rng):
    """Few letters make for many overlaps. Some tokens hold a part of a character, and in places an id has no token."""
    words = ["".join(rng.choices(LETTERS, k=rng.randint(1, 5))) for _ in range(30)] + list("abcdef")
    if kind == "byte-level":
        split, decoder = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False), decoders.ByteLevel()
        words = [split.pre_tokenize_str(word)[0][0] for word in words]
        words += [part for word in words for cut in [rng.randrange(len(word))] for part in (word[:cut], word[cut:])]
    elif kind == "word-piece":
        split, decoder = None, decoders.WordPiece()
        words += ["##" + word for word in words] + ["abcdef", "##"]
    else:
        split, decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        words = [word.replace(" ", "▁") for word in words] + ["▁"]
        if kind == "byte-fallback":
            words += [f"<0x{byte:02X}>" for byte in LETTERS.encode()]
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
            decoder = decoders.Sequence(steps)
    vocab = {token: token_id for token_id, token in enumerate(sorted({"<unk>", *words} - {""}))}
    if kind == "word-piece":
        vocab["far"] = len(vocab) + 2
        backend = Tokenizer(models.WordPiece(vocab, unk_token="<unk>"))
    else:
        backend = Tokenizer(models.BPE(vocab, [], unk_token="<unk>", byte_fallback=kind == "byte-fallback"))
        backend.pre_tokenizer = split
    backend.decoder = decoder
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    if kind != "word-piece":
        tokenizer.add_tokens(["<a b>"], special_tokens=rng.random() < 0.5)
    return tokenizer


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback", "metaspace", "word-piece"])
@pytest.mark.parametrize("seed", range(5))
def test_every_verdict_and_refusal_is_stocks(kind, seed):
    rng = random.Random(seed)
    tokenizer, num_stops = random_tokenizer(kind, rng), 0
    num_ids = max(tokenizer.get_vocab().values()) + 3
    rows = torch.tensor([rng.choices(range(num_ids), k=8) for _ in range(200)])
    for _ in range(25):
        strings = []
        for _ in range(rng.randint(1, 3)):
            tokens = tokenizer.convert_ids_to_tokens(rng.choice(rows.tolist()))
            text = tokenizer.convert_tokens_to_string(list(filter(None, tokens)))
            start = rng.randrange(len(text))
            strings.append(text[start : start + rng.randint(1, 9)] + rng.choice(["", "", "", "", "?"]))
        try:
            stocks = StopStringCriteria(tokenizer, strings)
        except ValueError:
            with pytest.raises(ValueError, match="unable to identify tokens"):
                stop_string_criteria(TokenTexts(tokenizer), strings)
            continue
        ours = stop_string_criteria(TokenTexts(tokenizer), strings)
        assert type(ours) is QuickStopStringCriteria
        for length in range(1, 9):
            verdicts = stocks(rows[:, :length], None)
            assert torch.equal(ours(rows[:, :length], None), verdicts), strings
            num_stops += int(verdicts.sum())
    assert num_stops > 100


@pytest.mark.parametrize("num_beams", [1, 3, 20])
def test_a_string_may_start_in_the_prompt_and_span_tokens(num_beams):
    (stock, paged), tokenizer = model_pair(), word_tokenizer()
    settings = {"max_new_tokens": 8, "num_beams": num_beams, "suppress_tokens": list(range(30)), "eos_token_id": 2}
    for seed, (start, end) in enumerate([(-1, 1), (-2, 2), (1, 4)]):
        prompts = [[*prompt, 40, 41] for prompt in random_prompts(3, 9, seed=seed)]
        (row,) = stock.generate(**left_padded(prompts[:1]), **settings).tolist()
        stop = tokenizer.decode(row[5 + start : 5 + end])[1:-1]
        stopped = settings | {"stop_strings": stop, "tokenizer": tokenizer}
        rows = served(paged, **left_padded(prompts), **stopped)[:, 11:].tolist()
        for prompt, got in zip(prompts, rows, strict=True):
            want = stock.generate(**left_padded([prompt]), **stopped)[0, len(prompt) :].tolist()
            assert got[: len(want)] == want
            assert set(got[len(want) :]) <= {0, 2}


def test_a_callers_own_criterion_replaces_the_strings():
    (stock, paged), tokenizer = model_pair(), word_tokenizer()
    own = {"stopping_criteria": [StopStringCriteria(tokenizer, "a b c")], "stop_strings": "w", "tokenizer": tokenizer}
    assert_matches_stock(stock, paged, random_prompts(4, 7), max_new_tokens=5, **own)


def test_stocks_loop_stops_on_our_criterion_after_a_fallback():
    (stock, paged), tokenizer = model_pair(), word_tokenizer()
    inputs = left_padded(random_prompts(4, 7)) | {"stop_strings": ["w5", "w7"], "tokenizer": tokenizer}
    inputs |= {"max_new_tokens": 40, "guidance_scale": 1.5}
    with pytest.warns(UserWarning, match="falls back"):
        got = paged.generate(**inputs)
    assert got.shape[1] < 47
    assert torch.equal(got, stock.generate(**inputs))


@pytest.mark.parametrize("ending", ["w40", "ld"])  # No token of the second string can end it, but "world" can.
def test_no_string_has_the_vocabulary_read(monkeypatch, ending):
    (_, paged), tokenizer, (prompt,) = model_pair(), word_tokenizer(), random_prompts(4)
    pipe = hf_paged.pipeline("text-generation", paged, tokenizer=tokenizer, max_new_tokens=2)
    strings, reads, get_vocab = (f"{n} {ending}" for n in itertools.count()), [], type(tokenizer).get_vocab
    monkeypatch.setattr(type(tokenizer), "get_vocab", lambda self: reads.append(1) or get_vocab(self))
    settings = {"tokenizer": tokenizer, "max_new_tokens": 2}
    paged.engine.generate([Request(prompt, stop_strings=next(strings), **settings) for _ in range(5)])
    for _ in range(3):
        served(paged, **left_padded([prompt]), stop_strings=next(strings), **settings)
        pipe(["Hello", "say"], stop_strings=[next(strings)], tokenizer=tokenizer)
    assert len(reads) <= 1
