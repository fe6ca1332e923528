"""One module for each engine, with a context manager `load(setting)` that gives the engine's `Generate`."""

from collections.abc import Callable

from benchmarks.workloads import Job

# Runs a job, and returns the number of output tokens, or None if the engine lacks a feature that the job needs.
Generate = Callable[[Job], int | None]
ENGINES = ("hf_paged", "stock", "openvino", "vllm", "llama_cpp")
