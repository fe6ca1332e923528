"""The machines of the paper's Table 1. docs/paper.md gives each figure's source."""

from dataclasses import dataclass

from hf_paged.bench.serving.errors import SetupError
from hf_paged.bench.serving.model_configs import ModelShape

_USABLE_SHARE = 0.95  # What weights and cache take together in each row of Table 1.


@dataclass(frozen=True)
class Hardware:
    """Figures are for one device, in bytes and seconds. The defaults are an A100-40GB's peaks in float16."""

    num_devices: int = 1
    memory: float = 40e9
    flops: float = 312e12
    memory_bandwidth: float = 1555e9
    link_bandwidth: float = 300e9  # NVLink, one way.
    host_bandwidth: float = 32e9  # PCIe 4.0 x16, one way.
    value_bytes: int = 2

    def kv_tokens(self, shape: ModelShape) -> int:
        """How many tokens fit beside the weights."""
        usable, weights = _USABLE_SHARE * self.memory * self.num_devices, shape.num_weights * self.value_bytes
        if weights >= usable:
            raise SetupError(
                f"the weights take {weights / 1e9:.1f} GB, and {self.num_devices} GPU(s) have {usable / 1e9:.1f} GB "
                "to use; raise --gpus or --gpu-memory"
            )
        return int((usable - weights) / (shape.num_layers * shape.kv_size * self.value_bytes))


# Each model's hardware and KV slots. The table omits LLaMA-13B, whose weights and tokens are OPT-13B's size.
TABLE_1 = {
    "opt-13b": (Hardware(), 15_700),
    "llama-13b": (Hardware(), 15_700),
    "opt-66b": (Hardware(num_devices=4), 9_700),
    "opt-175b": (Hardware(num_devices=8, memory=80e9, memory_bandwidth=2039e9), 60_100),
}
