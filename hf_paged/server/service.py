"""What all routes share: admission, the validation threads and the engine."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hf_paged.chat import ChatTemplate
from hf_paged.decoding.grammar.compiler import GrammarCompiler
from hf_paged.server.accounting import Account
from hf_paged.server.config import ServerConfig
from hf_paged.server.errors import ApiError, check_at_most, failure, invalid, logger
from hf_paged.server.generation import Generation
from hf_paged.server.metrics import Metrics
from hf_paged.server.options import Options
from hf_paged.server.served_model import ServedModel
from hf_paged.server.translation import Translator
from hf_paged.server.vocabulary import Vocabulary
from hf_paged.server.workers import SMALL_BYTES, Workers


class Service:
    def __init__(self, model: Any, tokenizer: Any, config: ServerConfig) -> None:
        self.config = config
        self.model = ServedModel(model, config, tokenizer.eos_token_id)
        self.vocabulary = Vocabulary(tokenizer, self.model.eos_ids)
        self.template = ChatTemplate(self.vocabulary.tokenizer)
        self.metrics = Metrics(self.model)
        self.grammars = GrammarCompiler(
            self.vocabulary.tokenizer, self.model.vocab_size, self.model.eos_ids, is_guarded=True
        )
        self._translator = Translator(self.model, self.vocabulary, config)
        # Each kind of long work has its own threads, so that a small request never waits behind it.
        self.readers = Workers(config.validation_workers, "read")
        self.writers = Workers(config.validation_workers, "write")
        self._small_workers = Workers(config.validation_workers, "validation")
        self._large_workers = Workers(config.validation_workers, "validation-large")
        # New grammars take turns at their trial. One that is known already passes them.
        self._grammar_workers = Workers(config.max_concurrent_requests, "grammar")
        self._compute_type = config.compute_type or f"{'gpu' if self.model.device.type == 'cuda' else 'cpu'}+optimized"
        self._free_slots = config.max_concurrent_requests

    def workers_for(self, size: int) -> Workers:
        """The threads that render and tokenize a text of that many bytes or characters."""
        return self._small_workers if size <= SMALL_BYTES else self._large_workers

    @contextmanager
    def account(self) -> Iterator[Account]:
        """Counts and logs a request to generate, however it ends."""
        account = Account(self._compute_type)
        self.metrics.requests.inc()
        try:
            yield account
        except asyncio.CancelledError:
            self.metrics.record_failure(None)
            logger.info("Dropped after %d new tokens", account.num_new_tokens)
            raise
        except Exception as cause:
            error = failure(cause)
            self.metrics.record_failure(error.error_type)
            logger.info("Failed with %d (%s)", error.status, error.error_type)
            raise error from None
        self.metrics.record_success(account)
        counts = account.num_prompt_tokens, account.num_new_tokens
        logger.info("Finished %d prompt and %d new tokens in %.3f s", *counts, account.durations.total)

    @contextmanager
    def slots(self, count: int) -> Iterator[None]:
        """Holds slots of the concurrency limit. Each sample, beam and prompt takes one."""
        limit = self.config.max_concurrent_requests
        if count > limit:
            raise invalid(f"{count} sequences are more than the server's --max-concurrent-requests of {limit}")
        if count > self._free_slots:
            raise ApiError(429, "overloaded", "Model is overloaded")
        self._free_slots -= count
        try:
            yield
        finally:
            self._free_slots += count

    async def prepare(self, account: Account, prompts: Sequence[str | list[int]], options: Options) -> list[Generation]:
        """Check every prompt. None of them runs yet."""
        if not self.model.engine.is_healthy:
            raise ApiError(424, "generation", "Request failed during generation: the engine is down; restart it")
        check_at_most("stop", len(options.stop), self.config.max_stop_sequences, "--max-stop-sequences")
        if options.grammar and self.config.disable_grammar_support:
            raise invalid("`grammar` is not supported: the server runs with --disable-grammar-support")
        grammar = await self._grammar_workers.run(self.grammars.compile, options.grammar) if options.grammar else None

        def generation(place: int, prompt: str | list[int]) -> Generation:
            request = self._translator.request(self._translator.prompt_ids(prompt, options), options, grammar)
            return Generation(self.model.engine, request, options, self.vocabulary, place * options.num_outputs)

        workers = self.workers_for(sum(map(len, prompts)))
        generations = await workers.run(lambda: [generation(place, prompt) for place, prompt in enumerate(prompts)])
        account.generations += generations
        account.num_characters = sum(len(prompt) for prompt in prompts if isinstance(prompt, str))
        return generations
