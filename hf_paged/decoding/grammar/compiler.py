"""Compiling grammars for one tokenizer."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from copy import copy
from functools import lru_cache
from threading import Lock
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from hf_paged.decoding.grammar.errors import GrammarError, not_valid
from hf_paged.decoding.grammar.matching import Grammar
from hf_paged.decoding.grammar.notation import without_forcing
from hf_paged.lazy import lazy_property

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_NUM_REMEMBERED = 32
_compilers: WeakKeyDictionary[Any, dict[tuple[int, ...], "GrammarCompiler"]] = WeakKeyDictionary()


class GrammarCompiler:
    """Any thread may use it. `is_guarded` is for strangers' grammars, whose CPU time is then limited.

    It does not keep its tokenizer alive.
    """

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: list[int], is_guarded: bool = False) -> None:
        self._tokenizer = ref(tokenizer)
        self._vocab_size = vocab_size
        self._eos_ids = [token_id for token_id in eos_ids if 0 <= token_id < vocab_size]
        self._is_guarded = is_guarded
        self._trial: subprocess.Popen[str] | None = None
        self._trial_lock = Lock()
        self._remembered = lru_cache(_NUM_REMEMBERED)(self._grammar_or_fault)

    def compile(self, grammar: str, name: str = "grammar") -> Grammar:
        """`grammar` is in llguidance's notation, and `name` is what the user called it."""
        if not (getattr(self._tokenizer(), "is_fast", False) and self._eos_ids):
            raise GrammarError(f"`{name}` needs a model that has an EOS token and a tokenizer.json")
        outcome = self._remembered(grammar)
        if isinstance(outcome, str):
            raise not_valid(name, outcome)
        return outcome

    def close(self) -> None:
        """End the trial process. Another is started if a grammar should still come."""
        process, self._trial = self._trial, None
        if process:
            process.kill()
            with suppress(BrokenPipeError), process:
                pass

    def _grammar_or_fault(self, text: str) -> Grammar | str:
        from hf_paged.decoding.grammar import trial

        tokenizer = self._guidance_tokenizer
        if self._spells_markup(text):
            text = without_forcing(text)
        if self._is_guarded:
            with self._trial_lock:
                if fault := self._try(text):
                    return fault
        matcher = trial.new_matcher(tokenizer, text)
        first_mask = matcher.compute_bitmask()
        return matcher.get_error() or Grammar(
            matcher, first_mask, frozenset(self._eos_ids), trial.CPU_SECONDS if self._is_guarded else None
        )

    def _spells_markup(self, grammar: str) -> bool:
        """llguidance tokenizes the text that a grammar forces, and then refuses a token such as `<think>` in it.
        A grammar that also gives the token's id does not force its text."""
        unescaped = grammar.replace("\\", "")
        return any(text in unescaped and f"<[{token_id}]>" not in grammar for token_id, text in self._markup.items())

    @lazy_property
    def _markup(self) -> dict[int, str]:
        tokenizer: Any = self._tokenizer()
        added = tokenizer.added_tokens_decoder.items()
        return {key: token.content for key, token in added if self._guidance_tokenizer.is_special_token(key)}

    def _try(self, grammar: str) -> str:
        lines: list[Any] = [grammar]
        if self._trial is None or self._trial.poll() is not None:
            self.close()
            self._trial = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.trial"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
            lines.insert(0, self._tokenizer_arguments())
        questions, answers = self._trial.stdin, self._trial.stdout
        assert questions and answers
        questions.writelines(f"{json.dumps(line)}\n" for line in lines)
        questions.flush()
        if not (answer := answers.readline()):
            raise RuntimeError("the process that checks grammars has ended; its error is in the server's log")
        return str(json.loads(answer))

    @lazy_property
    def _guidance_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        try:
            return LLTokenizer(*self._tokenizer_arguments())
        except ValueError as error:
            raise GrammarError(
                f"a constraint needs a tokenizer that is byte-level or falls back to bytes: {str(error)[:200]}"
            ) from None

    def _tokenizer_arguments(self) -> tuple[str, int, list[int]]:
        tokenizer: Any = self._tokenizer()
        # A tokenizer remembers its last call's padding and truncation, which would apply to the grammar's own text.
        backend = copy(tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        return backend.to_str(), max(self._vocab_size, len(tokenizer)), self._eos_ids


def compiler_for(tokenizer: Any, vocab_size: int, eos_ids: list[int]) -> GrammarCompiler:
    """One that lives as long as the tokenizer, since indexing a vocabulary takes about a second."""
    known, key = _compilers.setdefault(tokenizer, {}), (len(tokenizer), vocab_size, *eos_ids)
    if key not in known:
        known[key] = GrammarCompiler(tokenizer, vocab_size, eos_ids)
    return known[key]
