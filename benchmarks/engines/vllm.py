"""vLLM's offline `LLM` class, on the CPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from benchmarks.engines import Generate
from benchmarks.setting import Setting, peer_dtype
from benchmarks.workloads import TOP_K, Job

_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "2",  # GiB
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",  # It gets all cores, as the others do.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@contextmanager
def load(setting: Setting) -> Iterator[Generate]:
    os.environ.update(_ENVIRONMENT | dict(os.environ))  # vLLM reads these when it is imported.
    from vllm import LLM
    from vllm.sampling_params import BeamSearchParams, SamplingParams

    llm = LLM(setting.model, dtype=peer_dtype(), max_model_len=2048)

    def generate(job: Job) -> int:
        prompts = [{"prompt_token_ids": prompt} for prompt in job.prompts]
        if job.num_beams > 1:
            # A beam search takes one length for all prompts. Their mean keeps the total the same.
            length = round(fmean(job.output_lengths))
            llm.beam_search(prompts, BeamSearchParams(beam_width=job.num_beams, max_tokens=length, ignore_eos=True))
            return job.num_tokens
        decoding = {"n": job.num_samples, "top_k": TOP_K} if job.num_samples > 1 else {"temperature": 0}
        settings = [
            SamplingParams(max_tokens=length, ignore_eos=True, detokenize=False, **decoding)
            for length in job.output_lengths
        ]
        results = llm.generate(prompts, settings, use_tqdm=False)
        return sum(len(output.token_ids) for result in results for output in result.outputs)

    yield generate
