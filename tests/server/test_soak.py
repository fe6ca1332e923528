"""Ten minutes of mixed traffic over two adapters and the base model, with random disconnects and bad requests.

SOAK_SECONDS sets another length.
"""

import json
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.server.byte_model import saying, stock_text
from tests.server.live import launched, wait_until
from tests.server.lora import save_adapters

_ADAPTERS = ("one", "two")
_TOOLS = [{"type": "function", "function": {"name": "clock"}}]
_NUM_CLIENTS = 4
_MEAN_PAUSE_SECONDS = 0.5
_MAX_GROWTH_BYTES = 8 << 20


def random_request(rng):
    inputs = "Hello world " * rng.randrange(4) + str(rng.getrandbits(rng.randrange(1, 200)))
    parameters = rng.choice(
        [
            {"do_sample": True, "stop": ["a", "bc"], "top_n_tokens": 2},
            {"num_beams": 3, "details": True},
            {"watermark": True, "frequency_penalty": 1.0},
            {"grammar": saying(str(rng.random()))},
        ]
    )
    length, adapter = rng.randrange(1, 40), rng.choice([None, *_ADAPTERS])
    parameters["adapter_id"] = adapter
    extra = rng.choice([{}, {"use_beam_search": True, "stop": "ab"}, {"top_k": 5, "min_p": 0.1}])
    chat = rng.choice([{}, {"logprobs": True}, {"tools": _TOOLS, "tool_prompt": "Go", "truncate_prompt_tokens": 99}])
    scoring = rng.choice([{}, {"echo": True, "logprobs": 0 if "use_beam_search" in extra else 2}])
    openai = extra | {"model": adapter, "max_tokens": length, "n": rng.randrange(1, 4), "stream": rng.random() < 0.5}
    return rng.choice(
        [
            ("/generate", {"inputs": inputs, "parameters": parameters | {"max_new_tokens": length}}),
            ("/generate_stream", {"inputs": inputs, "parameters": parameters | {"max_new_tokens": length}}),
            ("/v1/completions", {"prompt": [inputs, "Hello"], **openai, **scoring}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": inputs}], **openai, **chat}),
        ]
    )


def act(server, rng):
    path, body = random_request(rng)
    (action,) = rng.choices(["finish", "hang up", "leave mid-body", "send rubbish"], [4, 3, 1, 2])
    if action == "finish":
        response = server.post(path, json=body)
        assert response.status_code == 200, response.text
        assert '"error_type"' not in response.text
    elif action == "hang up":
        with server.open_request(path, body):
            time.sleep(rng.expovariate(50))
    elif action == "leave mid-body":
        server.open_request(path, b'{"inputs": ', {"Content-Length": 99}).close()
    else:
        rubbish = rng.choice([json.dumps(body)[:-1], "[" * 9999, '{"inputs": NaN}', json.dumps({"inputs": "x" * 9999})])
        assert server.post(path, content=rubbish, headers={"content-type": "application/json"}).status_code == 422
    return action


def run_traffic(server, seconds, first_seed):
    def client(seed):
        rng, actions, end = random.Random(seed), Counter(), time.monotonic() + seconds
        while time.monotonic() < end:
            actions[act(server, rng)] += 1
            time.sleep(rng.expovariate(1 / _MEAN_PAUSE_SECONDS))
        return actions

    with ThreadPoolExecutor(_NUM_CLIENTS) as pool:
        return sum(pool.map(client, range(first_seed, first_seed + _NUM_CLIENTS)), Counter())


@pytest.mark.slow
def test_soak(checkpoint, stock, tmp_path):
    seconds, log = float(os.environ.get("SOAK_SECONDS", 600)), tmp_path / "log"
    # A cache this small is soon full, so it stops growing, and requests get preempted.
    flags = ["--model-id", checkpoint, "--hostname", "127.0.0.1", "--max-batch-total-tokens", "320"]
    adapters, stocks = save_adapters(tmp_path, *_ADAPTERS)
    with launched(log, *flags, "--lora-adapters", adapters) as server:
        process, actions, sizes = psutil.Process(server.process.pid), Counter(), []
        for tenth in range(10):
            actions += run_traffic(server, seconds / 10, tenth * _NUM_CLIENTS)
            wait_until(lambda: server.metrics()["hf_paged_cache_blocks_used"] == 0)
            sizes.append(process.memory_info().rss)
        metrics = server.metrics()
        outcomes = {name: value for name, value in metrics.items() if name.startswith("tgi_request_failure")}
        print(actions, outcomes, metrics["hf_paged_preemptions_total"], [round(size / 2**20, 1) for size in sizes])

        assert metrics["tgi_request_count"] == metrics["tgi_request_success"] + sum(outcomes.values())
        assert outcomes.keys() == {'tgi_request_failure{err="dropped"}', 'tgi_request_failure{err="validation"}'}
        assert sizes[-1] - sizes[2] < _MAX_GROWTH_BYTES  # The first three tenths are the warm-up.
        for name, model in {None: stock, **stocks}.items():
            answer = server.generate(adapter_id=name, max_new_tokens=20)["generated_text"]
            assert answer == stock_text(model, "Hello", max_new_tokens=20)
    assert not [line for line in log.read_text().splitlines() if "ERROR" in line or "Traceback" in line]
