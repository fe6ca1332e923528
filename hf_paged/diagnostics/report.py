"""Running every check, and printing a line for each."""

from collections.abc import Callable
from functools import partial

import torch

from hf_paged.diagnostics import generation, speed
from hf_paged.ops.interface import Ops
from hf_paged.ops.operands import DTYPES
from hf_paged.ops.selection import native_ops
from hf_paged.ops.selfcheck import HeadShape, kernel_errors, tolerance

# A block size, and the heads to check with it. On a GPU the last take the general kernel in every dtype.
HEADS = ((16, (HeadShape(9, 3, 64, 64), HeadShape(2, 2, 128, 128))), (4, (HeadShape(2, 1, 40, 24),)))
TIMED_HEADS, TIMED_BLOCK_SIZE = HeadShape(32, 8, 128, 128), 16
# Decode, then a prompt. The decode step's cache is larger than most processors' own.
TIMED_STEPS = {
    "cuda": (speed.Step(32, 1, 2048), speed.Step(4, 2048, 2048)),
    "cpu": (speed.Step(16, 1, 2048), speed.Step(1, 512, 512)),
}


class Report:
    """A check that raises is a failure like any other, and the rest still run."""

    def __init__(self, device: torch.device) -> None:
        self.num_failures = 0
        self._device = device

    def run(self) -> None:
        try:
            ops = native_ops(self._device.type)
        except (ImportError, LookupError, RuntimeError) as error:
            self._line("backend", False, str(error))
            return
        self._line("backend", True, ops.name)
        print("\nKernels against plain torch: the largest error, as a share of the largest value")
        for dtype in DTYPES:
            if dtype is torch.bfloat16 and self._lacks_bfloat16():
                print("  -     bfloat16: this GPU has none")
            else:
                self._attempt(_name(dtype), partial(self._kernels, ops, dtype))
        print("\nGeneration (greedy, sampled, beams) against stock: the largest error of a log-probability")
        on_gpu = self._device.type == "cuda"
        for family in generation.FAMILIES:
            for with_graphs in (False, True) if on_gpu else (False,):
                label = f"{family}, {'with' if with_graphs else 'without'} CUDA graphs" if on_gpu else family
                self._attempt(label, partial(self._generation, label, family, with_graphs))
        if not on_gpu:
            print("  -     CUDA graphs do not apply on a CPU")
        dtype, shape = torch.float16 if on_gpu else torch.bfloat16, TIMED_HEADS
        print(
            f"\nAttention against torch's SDPA on contiguous memory: {_name(dtype)}, "
            f"{shape.num_heads} heads of {shape.key_dim}, {shape.num_kv_heads} for keys and values"
        )
        for step in TIMED_STEPS[self._device.type]:
            kind = "decode" if step.num_queries == 1 else "prompt"
            label = f"{kind}, batch {step.batch_size}, context {step.context_len}"
            self._attempt(label, partial(self._speed, label, ops, dtype, step))

    def _kernels(self, ops: Ops, dtype: torch.dtype) -> None:
        errors: dict[str, list[float]] = {}
        for block_size, shapes in HEADS:
            for kernel, error in kernel_errors(ops, self._device, dtype, block_size, shapes):
                errors.setdefault(kernel, []).append(error)
        for kernel, found in errors.items():
            # Python's `max` may pass over a NaN.
            self._judge(f"{_name(dtype)} {kernel}", float(torch.tensor(found).max()), tolerance(dtype))

    def _generation(self, label: str, family: str, with_graphs: bool) -> None:
        self._judge(label, generation.generation_error(family, self._device, with_graphs), generation.TOLERANCE)

    def _speed(self, label: str, ops: Ops, dtype: torch.dtype, step: speed.Step) -> None:
        times = speed.time_attention(ops, self._device, dtype, TIMED_BLOCK_SIZE, TIMED_HEADS, step)
        self._judge(label, times.error, tolerance(dtype))
        print(f"        paged {times.paged_seconds * 1e3:.3f} ms, SDPA {times.sdpa_seconds * 1e3:.3f} ms")
        if step.num_queries == 1:
            read, copied = (
                times.cache_bytes / times.paged_seconds,
                speed.copy_bandwidth(self._device, times.cache_bytes),
            )
            print(
                f"        reads {read / 1e9:.1f} GB/s, {read / copied:.0%} of copy bandwidth ({copied / 1e9:.1f} GB/s)"
            )

    def _lacks_bfloat16(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.get_device_capability(self._device) < (8, 0)

    def _attempt(self, label: str, check: Callable[[], None]) -> None:
        try:
            check()
        except Exception as error:
            self._line(label, False, f"{type(error).__name__}: {error}")

    def _judge(self, label: str, error: float, limit: float) -> None:
        self._line(label, error <= limit, f"{error:.1e} (limit {limit:.0e})")

    def _line(self, label: str, has_passed: bool, detail: str) -> None:
        self.num_failures += not has_passed
        print(f"  {'ok' if has_passed else 'FAIL':<6}{label:<34}{detail}", flush=True)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
