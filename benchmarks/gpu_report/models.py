"""Whole models with random weights: their parity with stock, their speed, and where a step's time goes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from time import perf_counter
from typing import Any, NamedTuple

import torch
import transformers
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, supported_activities

from benchmarks.gpu_report.cases import model_dtype
from benchmarks.gpu_report.kernels import copy_bandwidth
from benchmarks.gpu_report.parts import Rows
from hf_paged import PagedConfig, Request, explain, patch, unpatch
from hf_paged.bench.throughput import Task, compare, ragged_tasks, run_paged

# A random model repeats itself, so that guessing ahead would skip most steps.
_CONFIG = PagedConfig(backend="cuda", speculation="off")
_FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
           "num_key_value_heads", "head_dim", "tie_word_embeddings")  # fmt: skip


class Setting(NamedTuple):
    model_type: str
    shape: tuple[int, ...]  # The values of `_FIELDS`.
    num_requests: int = 256
    prompt_tokens: int = 128  # This and the next are means.
    new_tokens: int = 64


_SETTINGS = {
    "Qwen3-0.6B": Setting("qwen3", (151936, 1024, 3072, 28, 16, 8, 128, True)),
    "LLaMA-3-8B": Setting("llama", (128256, 4096, 14336, 32, 32, 8, 128, False)),
    "tiny": Setting("llama", (64, 64, 64, 1, 1, 1, 64, False), num_requests=2, prompt_tokens=4, new_tokens=3),
}


def parity(name: str) -> Rows:
    """16-bit results differ with the order of their sums, so the measure is stock's difference from itself."""
    model, tasks = _model(name), _tasks(name)[:8]
    with _patched(model):
        requests = [Request(task.prompt, max_new_tokens=task.num_new_tokens, logprobs=True) for task in tasks]
        outputs = [result.outputs[0] for result in model.engine.generate(requests)]

    def stock_logprobs(attention: str) -> torch.Tensor:
        model.set_attn_implementation(attention)
        found = []
        for (prompt, _), output in zip(tasks, outputs, strict=True):
            token_ids = torch.tensor([prompt + output.token_ids], device="cuda")
            with torch.no_grad():
                logprobs = model(token_ids).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
            found.append(logprobs.gather(1, token_ids[0, len(prompt) :, None]).flatten().cpu())
        return torch.cat(found)

    eager, sdpa = stock_logprobs("eager"), stock_logprobs("sdpa")
    ours = torch.tensor([logprob for output in outputs for logprob in output.logprobs])
    error, noise = (float((other - sdpa).abs().mean()) for other in (ours, eager))
    # Stock rounds its logits to 16 bits and we do not, which the second term allows for.
    if not error <= (limit := 3 * noise + 2 * torch.finfo(model.dtype).eps):
        raise RuntimeError(f"log-probabilities differ from stock's by {error:.3g} on average; the limit is {limit:.3g}")
    return [{"Tokens": len(ours), "Mean error of a log-probability": error, "Stock's eager attention's": noise}]


def against_generate(name: str) -> Rows:
    model, ragged, bandwidth = _model(name), _tasks(name), copy_bandwidth(name == "tiny")
    tables = () if model.config.tie_word_embeddings else (model.get_input_embeddings().weight,)
    read_bytes = sum(x.nbytes for x in model.parameters()) - sum(x.nbytes for x in tables)
    single = [Task(ragged[0].prompt[:8], 2 * _SETTINGS[name].new_tokens)]
    rows: Rows = []
    for tasks in single, ragged:
        batch_sizes = sorted({len(tasks), max(1, len(tasks) // 4)})
        # Only stock's time is taken from this, since ours includes the capture of the graphs.
        found = compare(model, _CONFIG, tasks, 1, batch_sizes, 1, lambda *_: None)
        ours, stocks = _paged_speed(model, tasks), _num_tokens(tasks) / found.stock_seconds[0]
        speeds = {"Ours, tokens/s": ours, "Stock's": stocks, "Its batch size": found.stock_batch_size}
        share = ours * read_bytes / bandwidth if tasks is single else "-"
        rows.append({"Requests": len(tasks), **speeds, "Speed-up": ours / stocks, "Share of the weights' limit": share})
    return rows


def against_generate_batch(name: str) -> Rows:
    """Through the manager behind `generate_batch`, which takes each request's length, and starts up untimed."""
    model, tasks = _model(name), _tasks(name)
    ours = _paged_speed(model, tasks)
    torch.cuda.empty_cache()  # The manager sizes its cache by what the driver reports.
    theirs = generate_batch_speed(model, _tasks(name, seed=1), tasks)
    return [{"Requests": len(tasks), "Ours, tokens/s": ours, "generate_batch's": theirs, "Speed-up": ours / theirs}]


def generate_batch_speed(model: Any, warm_up: list[Task], tasks: list[Task], **options: Any) -> float:
    config = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    with model.continuous_batching_context_manager(generation_config=config, **options) as manager:
        for batch in warm_up, tasks:
            started, num_tokens, num_waiting = perf_counter(), 0, len(batch)
            for prompt, num_new_tokens in batch:
                manager.add_request(prompt, max_new_tokens=num_new_tokens)
            while num_waiting:
                if (result := manager.get_result(timeout=1)) is not None and result.is_finished():
                    num_tokens, num_waiting = num_tokens + len(result.generated_tokens), num_waiting - 1
                elif not manager.is_running():
                    break
            seconds = perf_counter() - started
            if num_tokens != _num_tokens(batch):
                raise RuntimeError(f"generate_batch made {num_tokens} of {_num_tokens(batch)} tokens; see its log")
    return num_tokens / seconds


def step_profile(name: str) -> Rows:
    """Prompts of one token, so that every step decodes. The profiler slows the host, so time is taken without it."""
    if ProfilerActivity.CUDA not in supported_activities():
        raise RuntimeError("this torch's profiler cannot trace a card")
    model, num_steps = _model(name), _SETTINGS[name].new_tokens
    rows: Rows = []
    for num_rows in 1, _SETTINGS[name].num_requests:
        tasks = [Task([row % model.config.vocab_size], num_steps) for row in range(num_rows)]
        step_us = 1e6 * num_rows / _paged_speed(model, tasks)
        with _patched(model):
            _warm_up(model, tasks)
            with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as run:
                run_paged(model, tasks, 1)
        spans = [
            (x.name, x.time_range.start, x.time_range.end) for x in run.events() if x.device_type == DeviceType.CUDA
        ]
        rows += [{"Rows": num_rows, **row} for row in time_shares(spans, num_steps, step_us)]
    return rows


def time_shares(spans: Iterable[tuple[str, float, float]], num_steps: int, step_us: float) -> Rows:
    """From the name, start and end of each piece of the card's work. Work that overlaps counts for the earlier one."""
    busy: dict[str, float] = defaultdict(float)
    reached = 0.0
    for name, start, end in sorted(spans, key=lambda span: span[1]):
        busy[name[:90]] += max(0.0, end - max(start, reached)) / num_steps
        reached = max(reached, end)
    if not busy:
        raise RuntimeError("the profiler saw no work on the card; it needs CUPTI, and permission to use it")
    longest = sorted(busy.items(), key=lambda item: -item[1])[:10]
    times = [("The whole step", step_us), ("The card is idle", step_us - sum(busy.values())), *longest]
    return [{"What": what, "us a step": time, "Share": time / step_us} for what, time in times]


@lru_cache(maxsize=1)
def _model(name: str) -> Any:
    setting = _SETTINGS[name]
    config = transformers.AutoConfig.for_model(setting.model_type, **dict(zip(_FIELDS, setting.shape, strict=True)))
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=model_dtype()).eval()
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # No EOS, so every length is known.
    return model


def _tasks(name: str, seed: int = 0) -> list[Task]:
    _, (vocab_size, *_), num_requests, prompt_tokens, new_tokens = _SETTINGS[name]
    return ragged_tasks(num_requests, prompt_tokens, new_tokens, vocab_size, seed)


def _num_tokens(tasks: list[Task]) -> int:
    return sum(task.num_new_tokens for task in tasks)


@contextmanager
def _patched(model: Any) -> Iterator[None]:
    patch(model, _CONFIG)
    try:
        if model.engine.stats().backend != "cuda":
            raise RuntimeError("the kernels failed their first-use check; run `hf-paged check`")
        if (explanation := explain(model, max_new_tokens=1)).path != "fused":
            raise RuntimeError(f"the model is not on the fused path: {explanation}")
        yield
    finally:
        unpatch(model)


def _paged_speed(model: Any, tasks: list[Task]) -> float:
    """Tokens a second."""
    with _patched(model):
        _warm_up(model, tasks)
        started = perf_counter()
        run_paged(model, tasks, 1)
        return _num_tokens(tasks) / (perf_counter() - started)


def _warm_up(model: Any, tasks: list[Task]) -> None:
    """A step's graph is captured when its shape comes again. The runs leave no prefixes behind."""
    for _ in range(2):
        run_paged(model, tasks, 1)
