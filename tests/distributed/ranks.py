"""Running a function on several ranks. They fork from one process that has imported torch, so a launch is cheap."""

import multiprocessing
import os
import tempfile
import time
import traceback
from pathlib import Path

import torch
from torch import distributed

import hf_paged
from tests.tiny import stock_model

# Only turns a hang into a failure.
DEADLINE_SECONDS = 180
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["hf_paged.patching.patch", "accelerate", "pytest", "transformers.models.llama.modeling_llama", __name__]
)


def on_ranks(num_ranks, function, *arguments, dying=(), environment=None, gpus=False, seconds=DEADLINE_SECONDS):
    """What each rank returns. Those in `dying` must end without returning, and the others must end cleanly."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _context.Process(target=_run, args=(rank, num_ranks, folder, environment or {}, gpus, function, arguments))
            for rank in range(num_ranks)
        ]
        deadline = time.monotonic() + seconds
        try:
            for process in processes:
                process.start()
            for rank, process in enumerate(processes):
                if rank not in dying:
                    process.join(max(0, deadline - time.monotonic()))
            statuses = [process.exitcode for rank, process in enumerate(processes) if rank not in dying]
        finally:
            for process in processes:
                process.kill()
                process.join()
        failures = "\n".join(f"rank {path.stem}: {path.read_text()}" for path in sorted(Path(folder).glob("*.error")))
        assert not failures, failures
        assert statuses == [0] * len(statuses)
        paths = [Path(folder, f"{rank}.result") for rank in range(num_ranks)]
        assert [rank for rank, path in enumerate(paths) if not path.exists()] == list(dying)
        return [torch.load(path, weights_only=False) if path.exists() else None for path in paths]


def _run(rank, num_ranks, folder, environment, gpus, function, arguments):
    os.environ.update(LOOPBACK | environment | {"LOCAL_RANK": str(rank), "ACCELERATE_USE_CPU": str(not gpus)})
    torch.set_num_threads(1)
    torch.manual_seed(1000 + rank)
    distributed.init_process_group("gloo", Path(folder, "store").as_uri(), rank=rank, world_size=num_ranks)
    try:
        torch.save(function(*arguments), Path(folder, f"{rank}.result"))
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())


def saved(folder, shape="llama-gqa", **overrides):
    """A stock model, which is also saved in `folder`."""
    stock = stock_model(shape, **overrides)
    stock.save_pretrained(folder)
    return stock


def sharded(folder, **paged_config):
    return hf_paged.AutoModelForCausalLM.from_pretrained(
        folder, tp_size=distributed.get_world_size(), paged_config=hf_paged.PagedConfig(**paged_config)
    )
