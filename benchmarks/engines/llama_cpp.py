"""llama.cpp's server, which is its way to batch requests. It has no beam search."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from benchmarks.engines import Generate
from benchmarks.local_server import HOST, local_server, open_url
from benchmarks.setting import Setting
from benchmarks.workloads import TOP_K, Job

_SLOTS, _SLOT_TOKENS = 32, 2304


@contextmanager
def load(setting: Setting) -> Iterator[Generate]:
    flags = {
        "--model": setting.converted_model("llama_cpp"),
        "--host": HOST,
        "--threads": len(os.sched_getaffinity(0)),
        "--parallel": _SLOTS,
        "--ctx-size": _SLOTS * _SLOT_TOKENS,
        "--cache-ram": 0,  # Otherwise it spends time saving the state of every finished prompt.
    }
    with local_server([setting.llama_server, *(word for flag in flags.items() for word in flag)]) as url:
        yield partial(_generate, url)


def _generate(url: str, job: Job) -> int | None:
    if job.num_beams > 1:
        return None
    decoding = {"temperature": 0, "top_k": 1}
    if job.num_samples > 1:
        decoding = {"temperature": 1, "top_k": TOP_K, "n_cmpl": job.num_samples}

    def count_tokens(prompt: list[int], length: int) -> int:
        body = {"prompt": prompt, "n_predict": length, "ignore_eos": True, **decoding}
        with open_url(f"{url}/completion", json.dumps(body).encode()) as reply:
            answer = json.load(reply)
        return sum(each["tokens_predicted"] for each in (answer if job.num_samples > 1 else [answer]))

    with ThreadPoolExecutor(_SLOTS // job.num_samples) as clients:
        return sum(clients.map(count_tokens, job.prompts, job.output_lengths))
