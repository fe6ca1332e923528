"""What the replies of both OpenAI routes have in common."""

from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from secrets import token_hex
from time import time
from typing import Any

from hf_paged.server.accounting import Account
from hf_paged.server.channel import Channel, to_json, to_long_json
from hf_paged.server.errors import ApiError
from hf_paged.server.routes.openai_bodies import SamplingBody
from hf_paged.server.workers import Workers

FINISH_REASONS = {None: None, "length": "length", "eos_token": "stop", "stop_sequence": "stop"}
_DONE = "[DONE]"


class Envelope:
    """Wraps choices, as one reply or as chunks."""

    def __init__(
        self,
        channel: Channel,
        account: Account,
        writers: Workers,
        body: SamplingBody,
        model_name: str,
        id_prefix: str,
        kind: str,
    ) -> None:
        self._channel = channel
        self._account = account
        self._writers = writers
        self._body = body
        fields = {
            "id": f"{id_prefix}-{token_hex(12)}",
            "object": kind,
            "created": int(time()),
            "model": model_name,
            "system_fingerprint": f"{package_version()}-native",
        }
        self._opening = to_json(fields).removesuffix("}")  # Encoded once, since every token repeats it.

    async def open_stream(self) -> None:
        await self._channel.open_stream(self._account.stream_headers(), _error_events)

    def chunk(self, choice: dict[str, Any], usage: dict[str, int] | None = None) -> str:
        return self._wrapped(to_json([choice]), usage)

    def long_chunk(self, choices: Iterable[dict[str, Any]], usage: dict[str, int] | None) -> str:
        """For a worker thread."""
        return self._wrapped(to_long_json(list(choices)), usage)

    async def close_stream(self, usage: dict[str, int]) -> None:
        last_chunks = [self._wrapped("[]", usage)] if self._body.stream_options.include_usage else []
        await self._channel.close_stream(*last_chunks, _DONE)

    async def reply(self, choices: Iterable[dict[str, Any]], usage: dict[str, int], is_long: bool) -> None:
        """A reply is long if it has an entry for each token. A worker then draws the choices from `choices`."""
        headers = self._account.reply_headers()
        if is_long:
            await self._channel.reply(await self._writers.run(self.long_chunk, choices, usage), headers)
        else:
            await self._channel.reply(self._wrapped(to_json(list(choices)), usage), headers)

    def _wrapped(self, choices: str, usage: dict[str, int] | None) -> str:
        return f'{self._opening},"choices":{choices},"usage":{to_json(usage) if usage else "null"}}}'


def usage_of(num_prompt_tokens: int, num_new_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_new_tokens,
        "total_tokens": num_prompt_tokens + num_new_tokens,
    }


@cache
def package_version() -> str:
    return version("hf-paged")


def _error_events(error: ApiError) -> list[str]:
    details = {"message": str(error), "http_status_code": error.status}
    return [to_json({"error": details, "error_type": error.error_type}), _DONE]
