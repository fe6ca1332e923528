"""Real steps, timed: the engine's batch, runner and decoders under any of the schedulers."""

from time import perf_counter
from typing import Any

import torch
from transformers import AutoConfig

from hf_paged.bench.serving.errors import SetupError
from hf_paged.bench.serving.server import WatchedScheduler
from hf_paged.bench.serving.workloads import Arrival, Workload
from hf_paged.cache.sequence import Sequence
from hf_paged.engine.batch import RunningBatch
from hf_paged.engine.config import PagedConfig
from hf_paged.engine.engine import BadRequest
from hf_paged.engine.job import Job, TooLarge
from hf_paged.engine.plan import Group
from hf_paged.engine.request import Request
from hf_paged.patching.patch import AutoModelForCausalLM, patch


def random_model(config: dict[str, Any]) -> Any:
    """Weights change no timing, since outputs have set lengths. float16 on a GPU, as in the paper."""
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    with torch.random.fork_rng(), torch.device(device):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=dtype).eval()


class MeasuredExecutor:
    """Takes over the model's engine."""

    def __init__(self, model: Any, scheduler: WatchedScheduler, workload: Workload, seed: int) -> None:
        limits = scheduler.limits
        config = PagedConfig(
            block_size=limits.block_size,
            num_blocks=limits.num_blocks,
            prefix_caching=limits.prefix_caching,
            frozen_weights=True,
        )
        self._engine = patch(model, config).engine
        self._scheduler = scheduler
        self._workload = workload
        self._seed = seed
        # No run should pay for the first call's checks, or for the first touch of the cache's pages.
        self._engine.generate([Request([1], max_new_tokens=1)])
        self._call, _ = self._engine._prepare([])
        self._call.runner.cache.release()
        self._batch = RunningBatch(self._call, scheduler.counters)
        self._batch.scheduler = scheduler
        self._call.runner.cache.grow(limits.num_blocks)
        for layer in self._call.runner.cache.layers:
            layer.zero_()
        self._progressed: list[Job] = []

    def submit(self, arrival: Arrival) -> Group:
        width, is_beam_search = self._workload.width, self._workload.is_beam_search
        request = Request(
            arrival.prompt,
            seed=self._seed,
            max_new_tokens=arrival.output_len,
            eos_token_id=None,
            do_sample=width > 1 and not is_beam_search,
            num_beams=width if is_beam_search else 1,
            num_return_sequences=width,
        )
        try:
            _, (job,) = self._engine._prepare([request])
        except BadRequest as error:
            if isinstance(error.__cause__, TooLarge):  # The scheduler can say so in this command's terms.
                self._scheduler.announce(Group([Sequence(arrival.prompt, b"")], width), arrival.output_len)
            raise SetupError(f"the engine refuses a request of this workload: {error.reason}") from error
        job.on_progress = lambda: self._progressed.append(job)
        self._scheduler.announce(job.group, arrival.output_len)
        self._batch.add(self._call, job)
        assert self._batch.scheduler is self._scheduler, "the batch has gone back to the engine's scheduler"
        return job.group

    def step(self) -> tuple[float, int, list[Group]]:
        start = perf_counter()
        self._batch.step()
        seconds = perf_counter() - start
        jobs, self._progressed = self._progressed, []
        if self._batch.has_shrunk:
            raise SetupError("memory ran out during the run; lower --kv-tokens or take a smaller model")
        for job in jobs:
            if job.error:
                raise job.error
        return seconds, len(jobs), [job.group for job in jobs if job.is_done]
