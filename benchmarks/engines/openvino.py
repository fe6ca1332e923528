"""OpenVINO GenAI's continuous batching, with its prefix cache on."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from openvino import Tensor
from openvino_genai import ContinuousBatchingPipeline, GenerationConfig, SchedulerConfig

from benchmarks.engines import Generate
from benchmarks.setting import Setting, peer_dtype
from benchmarks.workloads import TOP_K, Job

_CACHE_GB = 2


@contextmanager
def load(setting: Setting) -> Iterator[Generate]:
    scheduler = SchedulerConfig()
    scheduler.cache_size = _CACHE_GB
    scheduler.enable_prefix_caching = True
    arithmetic, cache = ("bf16", "bf16") if peer_dtype() == "bfloat16" else ("f32", "f16")
    properties = {"INFERENCE_PRECISION_HINT": arithmetic}
    if setting.peer_bits == 16:  # Its default cache has 8 bits, which we leave only to the quantized models.
        properties["KV_CACHE_PRECISION"] = cache
    pipeline = ContinuousBatchingPipeline(str(setting.converted_model("openvino")), scheduler, "CPU", properties)

    def generate(job: Job) -> int:
        decoding = {"num_beams": job.num_beams, "num_return_sequences": job.num_samples, "ignore_eos": True}
        if job.num_samples > 1:
            decoding |= {"do_sample": True, "top_k": TOP_K}
        results = pipeline.generate(
            [Tensor(np.array([prompt], dtype=np.int64)) for prompt in job.prompts],
            [GenerationConfig(min_new_tokens=size, max_new_tokens=size, **decoding) for size in job.output_lengths],
        )
        num_tokens = sum(len(output) for result in results for output in result.m_generation_ids)
        # Its beam search can stop short of the minimum. That is counted in its favour.
        if job.num_beams > 1:
            return job.num_tokens
        return num_tokens

    yield generate
