"""Poisson traffic for a server that speaks TGI's protocol."""

import asyncio
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

from hf_paged.bench.traffic_http import Endpoint, Recording

_WORDS = "the of and to in that was his with for had not her which from they were all one said there been when".split()  # noqa: SIM905


@dataclass(frozen=True)
class Arrival:
    seconds: float
    prompt: str
    prompt_tokens: int
    new_tokens: int


@dataclass(frozen=True)
class Outcome:
    """Times are in seconds from the start of the run."""

    sent: float
    token_times: list[float]
    error: str | None


def poisson_arrivals(count: int, rate: float, prompt_tokens: int, new_tokens: int, seed: int) -> list[Arrival]:
    """Lengths are uniform from half their mean to one and a half times it. An infinite rate sends all at once."""
    rng, arrivals, seconds = random.Random(seed), [], 0.0
    for _ in range(count):
        num_prompt, num_new = (rng.randint(mean - mean // 2, mean + mean // 2) for mean in (prompt_tokens, new_tokens))
        # A word is at least one token to any tokenizer, and the server truncates to the exact length.
        arrivals.append(Arrival(seconds, " ".join(rng.choices(_WORDS, k=num_prompt)), num_prompt, num_new))
        seconds += rng.expovariate(1) / rate
    return arrivals


async def send_all(
    endpoint: Endpoint, arrivals: Sequence[Arrival], concurrency: int | None, timeout: float
) -> list[Outcome]:
    """Sends each request at its time of arrival. If `concurrency` requests are open, it waits for one to end."""
    start, clients = perf_counter(), asyncio.Semaphore(concurrency or len(arrivals))

    async def send(arrival: Arrival) -> tuple[float, Recording]:
        parameters = {"truncate": arrival.prompt_tokens, "max_new_tokens": arrival.new_tokens}
        await asyncio.sleep(start + arrival.seconds - perf_counter())
        async with clients:
            sent = perf_counter()
            return sent, await endpoint.post({"inputs": arrival.prompt, "parameters": parameters}, timeout)

    recorded = await asyncio.gather(*map(send, arrivals))
    return [_outcome(sent, recording, start) for sent, recording in recorded]


def _outcome(sent: float, recording: Recording, start: float) -> Outcome:
    token_times = []
    try:
        for time, data in recording.events():
            event = json.loads(data)
            if "error" in event:
                raise ValueError(event["error"])
            token_times.append(time - start)
            if event.get("generated_text") is not None:
                return Outcome(sent - start, token_times, None)
        raise ValueError("the stream ended before its last token")
    except ValueError as error:
        return Outcome(sent - start, token_times, str(error))
