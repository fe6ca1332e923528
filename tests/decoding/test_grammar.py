import datetime
import decimal
import enum
import fractions
import ipaddress
import random
import uuid
from math import inf
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
import torch

from hf_paged.decoding.grammar import matching
from hf_paged.decoding.grammar.compiler import GrammarCompiler
from hf_paged.decoding.grammar.errors import GrammarError
from hf_paged.decoding.grammar.masks import allows, apply_masks
from hf_paged.decoding.grammar.notation import from_regex, from_schema, validate
from tests.server.byte_model import TOKENIZER
from tests.tiny import EOS

COMPILER = GrammarCompiler(TOKENIZER, len(TOKENIZER), [EOS])
_CLOSERS = [EOS, *TOKENIZER.convert_tokens_to_ids(list('"]},'))]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: bool


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    format: Literal["path"] = "path"


def random_text(grammar, rng):
    position, tokens = matching.Position(grammar), []
    while EOS not in tokens:
        allowed = [token_id for token_id in range(len(TOKENIZER)) if allows(position.mask, token_id)]
        tokens.append(rng.choices(allowed, [8 if token_id in _CLOSERS else 1 for token_id in allowed])[0])
        position.advance(tokens[-1])
    return TOKENIZER.decode(tokens[:-1])


@pytest.mark.parametrize(
    "kind",
    [
        set[int],
        frozenset[str],
        pydantic.conset(bool, min_length=1),
        Path,
        list[Path] | None,
        bytes,
        pydantic.SecretStr,
        pydantic.UUID4,
        pydantic.Base64Bytes,
        pydantic.Base64UrlBytes,
        pydantic.IPvAnyAddress,
        pydantic.IPvAnyInterface,
        ipaddress.IPv4Interface,
        dict[Colour, set[bool]],
        dict[Size, bool],
        dict[Literal["x", "y"], bool],
        dict[Literal["x"], bool],
        dict[uuid.UUID, bool],
        dict[datetime.date, bool],
        dict[Path, bool],
        dict[Annotated[str, pydantic.Field(max_length=3)], bool],
        tuple[Path, bool],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
    ids=str,
)
def test_pydantic_parses_whatever_its_schema_allows(kind):
    model, rng = pydantic.create_model("Model", value=(kind, ...)), random.Random(0)
    grammar = COMPILER.compile(from_schema(model))
    texts = {random_text(grammar, rng) for _ in range(12)}
    assert len(texts) > 2
    for text in texts:
        model.model_validate_json(text)


@pytest.mark.parametrize("kind", [decimal.Decimal, fractions.Fraction, datetime.datetime, pydantic.FilePath])
def test_other_ordinary_fields_are_accepted(kind):
    assert COMPILER.compile(from_schema(pydantic.create_model("Model", value=(kind, ...)))).first_mask.strip(b"\0")


def test_what_parsing_would_not_mend_is_refused_by_name():
    with pytest.raises(GrammarError, match="uniqueItems"):
        validate(from_schema(pydantic.TypeAdapter(pydantic.conset(int, min_length=2)).json_schema()))


def test_the_callers_schema_is_left_alone_and_a_constant_is_no_keyword():
    schema = {"properties": {"a": {"const": {"format": "path"}}, "b": {"format": "path"}}, "required": ["a"]}
    before = repr(schema)
    assert '{"const": {"format": "path"}}' in from_schema(schema)
    assert repr(schema) == before


@pytest.mark.parametrize("vocab_size", [61, 64, 100, 70_001])
def test_masks_ban_just_what_they_forbid(vocab_size):
    rng = np.random.default_rng(0)
    masks = [rng.bytes(max(8, vocab_size // 9)) if row % 11 not in (0, 1) else None for row in range(30)]
    scores = torch.randn(30, vocab_size)
    expected = scores.clone()
    for row, mask in enumerate(masks):
        if mask:
            bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=vocab_size, bitorder="little")
            expected[row, bits == 0] = -inf
    apply_masks(scores, masks)
    assert scores.equal(expected)


def test_a_guarded_compiler_limits_cpu_time(monkeypatch):
    compiler = GrammarCompiler(TOKENIZER, len(TOKENIZER), [EOS], is_guarded=True)
    try:
        with pytest.raises(GrammarError, match="too costly"):
            compiler.compile(from_regex("a?" * 100_000))
        positions = matching.Positions([compiler.compile(from_regex("a+"))])
    finally:
        compiler.close()
    monkeypatch.setattr(matching, "thread_time", iter([0.0, 0.0, 0.0, 5.0]).__next__)
    positions.follow(TOKENIZER.convert_tokens_to_ids(["a"]))
    with pytest.raises(GrammarError, match="too costly"):
        positions.follow(TOKENIZER.convert_tokens_to_ids(["a"]))
