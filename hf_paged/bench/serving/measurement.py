"""Real steps, timed: the engine under any of the schedulers."""

from array import array
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from transformers import AutoConfig

from hf_paged.bench.serving.errors import SetupError
from hf_paged.bench.serving.server import WatchedScheduler
from hf_paged.bench.serving.workloads import Arrival, Workload
from hf_paged.config import PagedConfig
from hf_paged.engine.core import EngineCore
from hf_paged.engine.core_client import CoreClient
from hf_paged.engine.engine import Engine
from hf_paged.engine.request import BadRequest, Request
from hf_paged.engine.request_state import RequestState, TooLarge
from hf_paged.engine.snapshot import ModelSnapshot
from hf_paged.patching.patch import AutoModelForCausalLM, patch
from hf_paged.patching.requests import RequestTranslator
from hf_paged.scheduling.sequence import Sequence, SequenceGroup


def random_model(config: dict[str, Any]) -> Any:
    """A model with random weights, which time like real ones since output lengths are forced.

    On a GPU it is float16, as in the paper.
    """
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    with torch.random.fork_rng(), torch.device(device):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=dtype).eval()


class _ScheduledBy(CoreClient):
    """Runs the engine with the given scheduler.

    The cache is written once first, so that no step pays for page faults.
    """

    def __init__(self, config: PagedConfig, scheduler: WatchedScheduler) -> None:
        super().__init__(config)
        self.counters, self._scheduler = scheduler.counters, scheduler

    def _new_core(self, snapshot: ModelSnapshot) -> EngineCore:
        core = EngineCore(snapshot, self._scheduler)
        core.runner.cache.grow(self._scheduler.limits.num_blocks)
        for layer in core.runner.cache.layers:
            layer.zero_()
        return core


class MeasuredExecutor:
    """Gives the model an engine of its own for one run."""

    def __init__(self, model: Any, scheduler: WatchedScheduler, workload: Workload, seed: int) -> None:
        limits = scheduler.limits
        config = PagedConfig(
            block_size=limits.block_size,
            num_blocks=limits.num_blocks,
            prefix_caching=limits.prefix_caching,
            frozen_weights=True,
            speculation="off",  # Forced answers repeat themselves, as real ones do not.
        )
        # The engine checks its kernels on first use. Doing that here keeps it out of the timed run.
        patch(model, replace(config, frozen_weights=False)).engine.generate([Request([1], max_new_tokens=1)])
        self._client = _ScheduledBy(config, scheduler)
        self._engine = Engine(model, self._client, RequestTranslator)
        self._scheduler = scheduler
        self._workload = workload
        self._seed = seed
        self._progressed: list[RequestState] = []

    def submit(self, arrival: Arrival) -> SequenceGroup:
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
            (state,) = self._engine.prepare([request])
        except BadRequest as error:
            if isinstance(error.__cause__, TooLarge):  # Our scheduler raises a message that names this command's flags.
                self._scheduler.announce(
                    SequenceGroup([Sequence(array("i", arrival.prompt), b"")], width), arrival.output_len
                )
            raise SetupError(f"the engine refuses a request of this workload: {error.reason}") from error
        state.on_progress = lambda: self._progressed.append(state)
        self._scheduler.announce(state, arrival.output_len)
        self._client.submit([state])
        self._client.settle()  # So that the scheduler's queue shows it before the next step.
        return state

    def step(self) -> tuple[float, int, list[SequenceGroup]]:
        start, counters, core = perf_counter(), self._scheduler.counters, self._client.core
        assert core
        steps = counters.steps
        self._engine.wait(lambda: counters.steps > steps or core.scheduler is not self._scheduler, [])
        seconds = perf_counter() - start
        states, self._progressed = self._progressed, []
        if core.has_shrunk:
            raise SetupError("memory ran out during the run; lower --kv-tokens or take a smaller model")
        for state in states:
            if state.error:
                raise state.error
        return seconds, len(states), [state for state in states if state.is_done]
