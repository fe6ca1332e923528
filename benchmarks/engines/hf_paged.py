"""hf_paged in bfloat16, through the names that every released version has."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.engines import Generate
from benchmarks.setting import Setting
from benchmarks.workloads import TOP_K, Job


@contextmanager
def load(setting: Setting) -> Iterator[Generate]:
    package = _import_from(setting.checkout)
    # Answers to random prompts repeat themselves, which would flatter speculation in the versions that have it.
    fields = {"speculation": "off"} if hasattr(package.PagedConfig, "speculation") else {}
    scheme = {"quantize": setting.quantize} if setting.quantize else {}
    model = package.AutoModelForCausalLM.from_pretrained(
        setting.model, dtype="bfloat16", paged_config=package.PagedConfig(backend="cpu", **fields), **scheme
    )

    def generate(job: Job) -> int:
        decoding = {"num_beams": job.num_beams, "do_sample": False}
        if job.num_samples > 1:
            decoding |= {"do_sample": True, "top_k": TOP_K, "num_return_sequences": job.num_samples}
        results = model.engine.generate(
            [
                package.Request(prompt, min_new_tokens=length, max_new_tokens=length, **decoding)
                for prompt, length in zip(job.prompts, job.output_lengths, strict=True)
            ]
        )
        return sum(len(output.token_ids) for result in results for output in result.outputs)

    yield generate


def _import_from(checkout: Path) -> Any:
    # An editable install supplies whatever a checkout lacks, and we would time its kernels without noticing.
    if not any((checkout / "hf_paged").glob("_cpu.*")):
        sys.exit(f"{checkout} has no compiled kernels; run `python setup.py build_ext --inplace` there")
    sys.path.insert(0, str(checkout))
    return import_module("hf_paged")
