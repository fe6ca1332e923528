"""From the scheduler's output to logits."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from hf_paged.models.model_input import ModelInput, ModelOutput
from hf_paged.models.paged_model import PagedModel
from hf_paged.models.spec import CacheLayout
from hf_paged.ops.interface import Ops
from hf_paged.ops.transfer import upload
from hf_paged.runner.buckets import Bucket, all_buckets, decode_bucket, prompt_bucket
from hf_paged.runner.capture import CudaRecorder
from hf_paged.runner.graphs import StepGraphs
from hf_paged.runner.kv_cache import PagedKVCache
from hf_paged.runner.packing import is_decode, long_chunks, pack
from hf_paged.scheduling.output import Limits, SchedulerOutput


class Runner:
    """Owns the cache's tensors and the CUDA graphs. It outlives calls, so it keeps no reference to the model."""

    def __init__(self, layout: CacheLayout, ops: Ops, cuda_graphs: bool = True) -> None:
        self.ops = ops
        self.cache = PagedKVCache(layout, ops)
        self._gpus = [device for device in layout.devices if device.type == "cuda"]
        self._streams: list[torch.cuda.Stream] = []
        self.graphs: StepGraphs | None = None
        if cuda_graphs and len(self._gpus) == 1 and ops.name == "cuda":
            self.graphs = StepGraphs(self._gpus[0], partial(CudaRecorder, self._gpus[0]))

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
        names = list(dict.fromkeys([chunk.sequence.adapter for chunk in output.chunks])) or [None]
        rope_lengths, long = _rope_lengths(model, output), long_chunks(output, self.ops)
        is_plain = output.num_tokens and not (embeddings or wants_hidden_states or rope_lengths or long)
        replays = is_plain and self.can_replay(model) and (names == [None] or model.batches_adapters)
        bucket = self._bucket(model, output) if replays else None
        if bucket and names != [None]:
            names = model.lora.choices  # One graph then serves any mixture.
        step = pack(output, self.cache.layout.block_size, bucket, extra, names)
        step.newest, step.rope_lengths, step.long_chunks = newest, rope_lengths, long
        step.num_blocks, step.embeddings, step.wants_hidden_states = num_blocks, list(embeddings), wants_hidden_states
        step.loads = [(sequence.blocks.tolist(), sequence.past) for sequence in output.loads]
        return self.execute(model, step)

    def capture_graphs(self, model: PagedModel, limits: Limits) -> None:
        """Capture now what steps within these limits would capture as they come. Their tokens are all padding."""
        if not self.can_replay(model):
            return
        # Largest first, so that the others fit into its scratch memory.
        buckets = all_buckets(min(limits.max_batch_tokens, model.max_graph_tokens), limits.max_sequences)
        choices: list[list[str | None]] = [[None], model.lora.choices] if model.batches_adapters else [[None]]
        for bucket, names in product(buckets, choices):
            if bucket.num_tokens <= model.max_graph_tokens and self.can_replay(model):
                step = pack(SchedulerOutput(), limits.block_size, bucket, adapter_names=names)
                step.num_blocks = 1
                for _ in range(2):  # The second is captured.
                    self.execute(model, step)

    def can_replay(self, model: PagedModel) -> bool:
        return self.graphs is not None and model.graph_key is not None and not self.graphs.has_failed(model.graph_key)

    def execute(self, model: PagedModel, step: ModelInput) -> ModelOutput:
        cache, num_wanted = self.cache, step.num_wanted
        self._follow_streams()
        self._prepare_cache(step)
        if not step.num_tokens:
            return ModelOutput(torch.empty((0, model.num_logits)))
        graphs = None if num_wanted is None else self.graphs
        if graphs:
            step = replace(step, indices=graphs.load(step.indices, model.graph_key))
        elif model.device.type != "cpu":
            step = replace(step, indices=upload(step.indices, model.device))
        step.fill_in_newest()
        if (copies := step.copies) is not None:
            self.ops.copy_blocks(cache, copies)
        if num_wanted is None:
            forward = model.unfused_forward if step.wants_hidden_states else model.forward
            return forward(cache, cache.states, step)._replace(extra=step.extra)
        begin = partial(model.forward.begin, cache)
        rows = graphs.run(step, begin) if graphs else begin(step)
        return ModelOutput(model.forward.finish(cache, step, rows, num_wanted), extra=step.extra)

    def _bucket(self, model: PagedModel, output: SchedulerOutput[Any]) -> Bucket | None:
        """None if the step is to run eagerly."""
        if is_decode(output):
            bucket = decode_bucket(output.num_tokens)
        else:
            num_logits = sum([chunk.num_logits for chunk in output.chunks])
            bucket = prompt_bucket(output.num_tokens, max(len(output.chunks), num_logits))
        return bucket if bucket and bucket.num_tokens <= model.max_graph_tokens else None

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


def _rope_lengths(model: PagedModel, output: SchedulerOutput[Any]) -> list[int]:
    """Empty if the positions alone decide."""
    if model.plain_rope_length is None:
        return []
    lengths = [
        max(chunk.sequence.prefill_len, position + 1)
        for chunk in output.chunks
        for position in range(chunk.start, chunk.end + len(chunk.draft))
    ]
    return lengths if max(lengths, default=0) > model.plain_rope_length else []
