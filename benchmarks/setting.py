"""What the engines of one comparison load, and where the peers' files are."""

import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PEERS = ROOT / "build" / "peers"


@dataclass(frozen=True)
class Setting:
    model: str = DEFAULT_MODEL
    peers: Path = DEFAULT_PEERS
    peer_bits: int = 16  # Of OpenVINO's and llama.cpp's weights.
    checkout: Path = ROOT  # Where hf_paged is imported from.
    quantize: str | None = None  # hf_paged's scheme.

    def python(self, engine: str) -> Path:
        """OpenVINO and vLLM pin their own dependencies, so each has a virtual environment."""
        return self.peers / engine / "bin/python" if engine in ("openvino", "vllm") else Path(sys.executable)

    def converted_model(self, engine: str) -> Path:
        return self.peers / "models" / f"{self.model.strip('/').replace('/', '--')}.{self.peer_bits}.{engine}"

    @property
    def llama_server(self) -> Path:
        return self.peers / "llama-server"

    def needed_files(self, engine: str) -> list[Path]:
        if engine == "llama_cpp":
            return [self.llama_server, self.converted_model(engine)]
        return [self.python(engine), *([self.converted_model(engine)] if engine == "openvino" else [])]


def peer_dtype() -> str:
    """On a processor with no bfloat16 instructions, stock and the peers are slow in that type or refuse it."""
    return "bfloat16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text().split() else "float32"
