"""From the scheduler's output to logits."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_paged.models.model_input import ModelInput, ModelOutput
from hf_paged.models.paged_model import PagedModel
from hf_paged.models.spec import CacheLayout
from hf_paged.ops.interface import Ops
from hf_paged.runner.graphs import MAX_GRAPH_ROWS, CudaRecorder, DecodeGraphs, bucket_size
from hf_paged.runner.kv_cache import PagedKVCache
from hf_paged.runner.packing import pack
from hf_paged.scheduling.output import SchedulerOutput


class Runner:
    """Owns the cache's tensors and the CUDA graphs. It outlives calls, so it keeps no reference to the model."""

    def __init__(self, layout: CacheLayout, ops: Ops, cuda_graphs: bool = True) -> None:
        self.ops = ops
        self.cache = PagedKVCache(layout, ops)
        self._gpus = [device for device in layout.devices if device.type == "cuda"]
        self._streams: list[torch.cuda.Stream] = []
        self.graphs: DecodeGraphs | None = None
        if cuda_graphs and len(self._gpus) == 1 and ops.name == "cuda":
            self.graphs = DecodeGraphs(self._gpus[0], partial(CudaRecorder, self._gpus[0]))

    def wait_for_devices(self) -> None:
        for stream in self._streams:
            stream.synchronize()

    def run(
        self, model: PagedModel, output: SchedulerOutput[Any], num_blocks: int,
        embeddings: Sequence[tuple[int, Tensor]] = (), wants_hidden_states: bool = False,
        extra: "array[int] | None" = None, newest: Tensor | None = None,
    ) -> ModelOutput:  # fmt: skip
        """The logits of the step's chunks in their order. The cache first grows to `num_blocks`.

        `extra` travels to the device with the step's indices. A chunk that ends past its sequence's tokens takes its
        last one from `newest`, an int32 vector on the device, at the sequence's `newest_row`.
        """
        num_tokens, adapters = output.num_tokens, [chunk.sequence.adapter for chunk in output.chunks]
        names_adapters = adapters.count(None) < len(adapters)
        replays = (
            self.can_replay(model)
            and 0 < num_tokens <= MAX_GRAPH_ROWS
            and not (embeddings or wants_hidden_states or names_adapters)
            and all(x.num_logits and x.end == x.start + 1 for x in output.chunks)
        )
        num_padding = bucket_size(num_tokens) - num_tokens if replays else None
        step = pack(output, self.cache.layout.block_size, num_padding, extra)
        step.newest = newest
        step.num_blocks, step.embeddings, step.wants_hidden_states = num_blocks, list(embeddings), wants_hidden_states
        step.loads = [(sequence.blocks.tolist(), sequence.past) for sequence in output.loads]
        if names_adapters:
            step.adapters = adapters
        if model.rope_scaling:
            step.rope_lengths = [
                max(chunk.sequence.prefill_len, position + 1)
                for chunk in output.chunks
                for position in range(chunk.start, chunk.end + len(chunk.draft))
            ]
        return self.execute(model, step)

    def can_replay(self, model: PagedModel) -> bool:
        return self.graphs is not None and not self.graphs.has_failed and model.graph_key is not None

    def execute(self, model: PagedModel, step: ModelInput) -> ModelOutput:
        ops, cache = self.ops, self.cache
        self._follow_streams()
        self._prepare_cache(step)
        if not step.num_tokens:
            return ModelOutput(torch.empty((0, model.num_logits)))
        graphs = None if step.num_padding is None else self.graphs
        if graphs:
            step = replace(step, indices=graphs.load(step.indices, model.graph_key))
        elif model.device.type != "cpu":
            is_cuda = model.device.type == "cuda"
            indices = step.indices.pin_memory() if is_cuda else step.indices
            step = replace(step, indices=indices.to(model.device, non_blocking=is_cuda))
        step.fill_in_newest()
        if (copies := step.copies) is not None:
            ops.copy_blocks(cache, copies)
        if not graphs:
            forward = model.unfused_forward if step.wants_hidden_states else model.forward
            return forward(cache, cache.states, step)._replace(extra=step.extra)
        logits = graphs.run(step.num_tokens, lambda inputs: model.forward(cache, cache.states, inputs).logits)
        return ModelOutput(logits[: step.num_tokens - (step.num_padding or 0)], extra=step.extra)

    def _follow_streams(self) -> None:
        """Steps run on their callers' threads, and each may have CUDA streams of its own. Finish the last one's work
        before another stream touches the cache."""
        streams = [torch.cuda.current_stream(device) for device in self._gpus]
        if streams != self._streams:
            self.wait_for_devices()
            self._streams = streams

    def _prepare_cache(self, step: ModelInput) -> None:
        if step.num_blocks > self.cache.num_blocks:
            self.cache.grow(step.num_blocks)
        for ticket in step.dropped_swaps:
            self.cache.drop_swapped(ticket)
        for swap_out in step.swap_outs:
            self.cache.swap_out(*swap_out)
        for swap_in in step.swap_ins:
            self.cache.swap_in(*swap_in)
        for blocks, past in step.loads:
            self.cache.write(blocks, past)
        self.cache.prepare_states(step.num_states, step.state_copies, step.new_states)
