"""Compiling grammars, on a thread of their own so that a costly one delays no plain request."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from hf_paged.lazy import lazy_property
from hf_paged.server.errors import invalid
from hf_paged.server.grammar import trial

_NUM_REMEMBERED = 32
_MAX_FAULT_CHARACTERS = 400


class GrammarCompiler:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._thread = ThreadPoolExecutor(1, "hf-paged-grammar")
        self._trial: subprocess.Popen[str] | None = None
        self._remembered = lru_cache(_NUM_REMEMBERED)(self._matcher_or_fault)

    async def compile(self, grammar: str) -> LLMatcher:
        """Returns a matcher that other requests may also get, so callers must work on copies."""
        if not (self._tokenizer.is_fast and self._eos_ids):
            raise invalid("`grammar` needs a model that has an EOS token and a tokenizer.json")
        outcome = await asyncio.get_running_loop().run_in_executor(self._thread, self._remembered, grammar)
        if isinstance(outcome, str):
            raise invalid(f"`grammar` is not valid: {outcome[:_MAX_FAULT_CHARACTERS]}")
        return outcome

    def close(self) -> None:
        """End the trial process. Another is started if a grammar should still come."""
        process, self._trial = self._trial, None
        if process:
            process.kill()
            with suppress(BrokenPipeError), process:
                pass

    def _matcher_or_fault(self, grammar: str) -> LLMatcher | str:
        return self._try(grammar) or trial.new_matcher(self._guidance_tokenizer, grammar)

    def _try(self, grammar: str) -> str:
        lines: list[Any] = [grammar]
        if self._trial is None or self._trial.poll() is not None:
            self.close()
            self._trial = subprocess.Popen(
                [sys.executable, "-m", trial.__name__],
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
    def _guidance_tokenizer(self) -> LLTokenizer:
        return LLTokenizer(*self._tokenizer_arguments())

    def _tokenizer_arguments(self) -> tuple[str, int, list[int]]:
        return self._tokenizer.backend_tokenizer.to_str(), max(self._vocab_size, len(self._tokenizer)), self._eos_ids
