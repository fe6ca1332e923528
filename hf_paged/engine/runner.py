"""From a plan to logits."""

from functools import partial

import torch
from torch import Tensor

from hf_paged.cache.kv_cache import CacheLayout, PagedKVCache
from hf_paged.engine.graphs import MAX_GRAPH_ROWS, CudaRecorder, DecodeGraphs, bucket_size
from hf_paged.engine.packing import Order, pack, unpack
from hf_paged.engine.plan import Plan
from hf_paged.models.bound import BoundModel
from hf_paged.ops.interface import Ops


class Runner:
    """Owns what lies on the devices. It outlives calls, and holds neither the model nor anything computed from it
    once its cache is released."""

    def __init__(self, layout: CacheLayout, ops: Ops) -> None:
        self.ops = ops
        self.cache = PagedKVCache(layout, ops)
        self._gpus = [device for device in set(layout.devices) if device.type == "cuda"]
        self._streams: list[torch.cuda.Stream] = []
        self.graphs: DecodeGraphs | None = None
        if len(self._gpus) == 1 and ops.name == "cuda":
            self.graphs = DecodeGraphs(self._gpus[0], layout.block_size, partial(CudaRecorder, self._gpus[0]))

    def follow_streams(self) -> None:
        """Callers take turns to run steps, and each may have streams of its own."""
        streams = [torch.cuda.current_stream(device) for device in self._gpus]
        if streams != self._streams:
            self.wait_for_devices()
            self._streams = streams

    def wait_for_devices(self) -> None:
        for stream in self._streams:
            stream.synchronize()

    def run(self, model: BoundModel, plan: Plan, embeddings: list[tuple[int, Tensor]]) -> Tensor | None:
        """The logits of the plan's chunks, in their order, if it has any chunks."""
        is_decode = len(plan.chunks) == plan.num_tokens and all(chunk.num_logits for chunk in plan.chunks)
        is_replayed = is_decode and plan.num_tokens <= MAX_GRAPH_ROWS and not embeddings and self.can_replay(model)
        num_padding = bucket_size(plan.num_tokens) - plan.num_tokens if is_replayed else 0
        packed = pack(plan, self.cache.layout.block_size, num_padding) if plan.chunks else None
        return self.carry_out(model, Order(plan, packed, is_replayed, embeddings))

    def can_replay(self, model: BoundModel) -> bool:
        return self.graphs is not None and not self.graphs.has_failed and model.graph_key is not None

    def carry_out(self, model: BoundModel, order: Order) -> Tensor | None:
        ops, cache, (plan, packed, is_replayed, embeddings) = self.ops, self.cache, order
        for ticket in plan.dropped_swaps:
            cache.drop_swapped(ticket)
        for swap_out in plan.swap_outs:
            cache.swap_out(*swap_out)
        for swap_in in plan.swap_ins:
            cache.swap_in(*swap_in)
        if packed is None:
            return None

        graphs = self.graphs if is_replayed else None
        if graphs:
            values = graphs.load(packed, model.graph_key)
        elif model.device.type == "cuda":
            values = packed.values.pin_memory().to(model.device, non_blocking=True)
        else:
            values = packed.values.to(model.device)
        if packed.num_copies:
            ops.copy_blocks(cache, packed.copies(values))
        inputs = unpack(values, packed.shape, embeddings)
        if not graphs:
            return model.logits(ops, cache, inputs)
        hidden = graphs.run(packed.shape.num_tokens, partial(model.hidden_states, ops, cache))
        return model.head(ops, cache, inputs, hidden[: plan.num_tokens])
