"""The model as a call finds it. Weights, hooks, adapters and autocast may all change between calls."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from os import urandom
from typing import Any
from weakref import WeakKeyDictionary

from hf_paged.config import PagedConfig
from hf_paged.models.paged_model import Findings, PagedModel
from hf_paged.models.spec import CacheLayout
from hf_paged.models.step import restoring_current_step
from hf_paged.ops.interface import Ops
from hf_paged.ops.selection import select_ops
from hf_paged.runner.admission import admit
from hf_paged.runner.runner import Runner
from hf_paged.runner.sizing import plan_limits
from hf_paged.scheduling.output import Limits


@dataclass(frozen=True)
class ModelSnapshot:
    """What the requests of one call have in common."""

    model: PagedModel
    runner: Runner
    limits: Limits
    fingerprint: bytes
    namespace: bytes  # Sequences share cached blocks only within a namespace.
    speculates: bool  # Whether requests may be guessed ahead without asking.

    def is_current(self, meanwhile: Callable[[], None] = lambda: None) -> bool:
        return self.model.fingerprint.matches(self.fingerprint, meanwhile)


class Snapshots:
    """Takes snapshots, and keeps one runner for as long as the model needs the same kind of cache."""

    def __init__(self, config: PagedConfig) -> None:
        self.config = config
        self.runner: Runner | None = None
        self.num_blocks = 0  # The cap that the latest snapshot was given.
        self._findings: dict[Any, Findings] = {}  # By the model's structure.
        self._of_assistants: WeakKeyDictionary[Any, Snapshots] = WeakKeyDictionary()
        self._lock = threading.RLock()

    def take(self, module: Any, in_use: tuple[Runner, Limits] | None = None) -> ModelSnapshot:
        """Raises `Unsupported` if the engine cannot serve the model. A pool that is `in_use` keeps its limits."""
        with self._lock, restoring_current_step():
            model, config = PagedModel(module, self._findings, self.config.frozen_weights), self.config
            layout = replace(model.cache_layout(config.block_size), is_int8=config.kv_cache_dtype == "int8")
            runner = self.runner
            if runner is None or runner.cache.layout != layout:
                shapes = [layer.shape for layer in layout.layers]
                ops = select_ops(config.backend, layout.devices, layout.dtype, layout.block_size, shapes)
                self.runner = runner = self.new_runner(layout, ops)
            admit(model, runner.ops, config.block_size)
            limits = in_use[1] if in_use and in_use[0] is runner else self.plan_limits(layout, model.num_logits)
            self.num_blocks = limits.num_blocks
            fingerprint = model.fingerprint()
            namespace = fingerprint if config.frozen_weights else urandom(16)
            return ModelSnapshot(model, runner, limits, fingerprint, namespace, config.speculation == "auto")

    def of_assistant(self, module: Any) -> "Snapshots":
        """Its runner is this engine's alone, even if the assistant has an engine of its own."""
        with self._lock:
            return self._of_assistants.setdefault(module, Snapshots(self.config))

    def new_runner(self, layout: CacheLayout, ops: Ops) -> Runner:
        return Runner(layout, ops, self.config.cuda_graphs)

    def plan_limits(self, layout: CacheLayout, vocab_size: int) -> Limits:
        return plan_limits(self.config, layout, vocab_size)
