"""How long a step takes: the only thing that a simulation models."""

from hf_paged.bench.serving.hardware import Hardware
from hf_paged.bench.serving.model_configs import ModelShape
from hf_paged.scheduling.output import SchedulerOutput

# NCCL's own estimate for a small ring all-reduce over NVLink.
_ALL_REDUCE_SECONDS = 6.6e-6
_HOP_SECONDS = 0.6e-6


class CostModel:
    """Each part of a step takes the longer of its arithmetic and its reads, and the step takes the sum of its parts."""

    def __init__(self, shape: ModelShape, hardware: Hardware, block_size: int) -> None:
        devices, value_bytes, layers = hardware.num_devices, hardware.value_bytes, shape.num_layers
        # Seconds for all devices together to multiply and add once, and to read one value.
        product, read = 2 / (devices * hardware.flops), value_bytes / (devices * hardware.memory_bandwidth)
        self._layers_read = layers * shape.layer_weights * read
        self._layers_per_token = layers * shape.layer_weights * product
        self._head_read = shape.head_weights * read
        self._head_per_row = shape.head_weights * product
        self._kv_per_token = layers * shape.kv_size * read
        self._attention_per_pair = layers * 2 * shape.query_size * product
        self._copy_per_block = 2 * block_size * self._kv_per_token
        self._swap_per_block = block_size * self._kv_per_token * hardware.memory_bandwidth / hardware.host_bandwidth
        # Two all-reduces a layer. A ring passes one share of the activations at each hop.
        reduces, hops = (2 * layers if devices > 1 else 0), 2 * (devices - 1)
        self._reduce_latency = reduces * (_ALL_REDUCE_SECONDS + hops * _HOP_SECONDS)
        self._reduce_per_token = reduces * hops * shape.hidden_size * value_bytes / devices / hardware.link_bandwidth

    @property
    def lone_token_seconds(self) -> float:
        """The time of a step with one token, which is the shortest possible."""
        return self._forward_seconds(1, 1, 1, 1)

    def seconds(self, output: SchedulerOutput) -> float:
        context = pairs = rows = 0
        for _, _, start, end, _, num_logits in output.chunks:
            context += end
            pairs += end if end - start == 1 else (end - start) * (start + end + 1) // 2
            rows += num_logits
        seconds = self._forward_seconds(output.num_tokens, rows, context, pairs) if context else 0.0
        if output.swap_outs or output.swap_ins:
            swapped = sum(len(out[1]) for out in output.swap_outs) + sum(len(back[2]) for back in output.swap_ins)
            seconds += swapped * self._swap_per_block
        return seconds + len(output.copies) // 2 * self._copy_per_block

    def _forward_seconds(self, tokens: int, rows: int, context: int, pairs: int) -> float:
        """`context` counts the tokens whose keys and values are read, and `pairs` each query with each of its keys."""
        return (
            max(self._layers_read, tokens * self._layers_per_token)
            + (max(self._head_read, rows * self._head_per_row) if rows else 0.0)
            + max((context + tokens) * self._kv_per_token, pairs * self._attention_per_pair)
            + self._reduce_latency
            + tokens * self._reduce_per_token
        )
