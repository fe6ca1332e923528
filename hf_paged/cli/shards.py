"""Running a command on one rank or several."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from select import select
from shutil import rmtree
from tempfile import mkdtemp
from typing import Any

from hf_paged.cli.parsing import UserError

# For a rank that this module started: its end of a socket to rank 0, and the folder in which the ranks meet.
_LINK, _MEETING = "HF_PAGED_SHARD_LINK", "HF_PAGED_SHARD_MEETING"
_EXIT_SECONDS = 3


def run_sharded(num_shard: int, load: Callable[[int], Any], lead: Callable[[Any], int]) -> int:
    """Every rank calls `load(tp_size)`. Only the first calls `lead(model)`, and the others follow its steps.

    Unless a launcher has started the others, they are started by running this process's command line again, with no
    stdin or stdout.
    """
    if num_shard < 1:
        raise UserError(f"--num-shard must be at least 1, not {num_shard}")
    if num_shard == 1:
        return lead(load(1))
    if _LINK in os.environ:
        return _run_started_rank(num_shard, load)
    from hf_paged.distributed.heartbeat import RankFailure
    from hf_paged.distributed.launch import num_launched, rank_starter

    if num_launched() not in (1, num_shard):
        raise UserError(f"the launcher started {num_launched()} processes; pass --num-shard {num_launched()}")
    ranks = _StartedRanks(num_shard)
    token = rank_starter.set(ranks.start if num_launched() == 1 else None)
    try:
        return _take_part(load(num_shard), lead)
    except RankFailure as failure:
        raise UserError(str(failure)) from failure
    finally:
        rank_starter.reset(token)
        ranks.stop()


def _take_part(model: Any, lead: Callable[[Any], int]) -> int:
    client = model._paged_client
    if client.tp_group.rank:
        client.follow(model)
        return 0
    client.lead_alone()
    with client.tp_group.together():
        status = lead(model)
    client.dismiss()
    return status


class _StartedRanks:
    def __init__(self, num_shard: int) -> None:
        self._num_shard = num_shard
        self._ranks: list[tuple[subprocess.Popen[bytes], socket.socket]] = []
        self._meeting: str | None = None
        self._is_stopping = False

    def start(self) -> None:
        import torch

        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // self._num_shard))
        self._meeting = mkdtemp(prefix="hf-paged-")
        size = str(self._num_shard)
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        # The ranks have no authentication, so they listen on loopback only.
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
        shared = {"OMP_NUM_THREADS": str(torch.get_num_threads()), _MEETING: self._meeting}
        for rank in range(1, self._num_shard):
            link, far_end = socket.socketpair()
            with far_end:
                process = subprocess.Popen(
                    [sys.executable, *sys.orig_argv[1:]],
                    env=os.environ
                    | shared
                    | {"RANK": str(rank), "LOCAL_RANK": str(rank), _LINK: str(far_end.fileno())},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[far_end.fileno()],
                    start_new_session=True,  # Ctrl-C is for rank 0, which may want to finish its requests first.
                )
            self._ranks.append((process, link))
        # Wait until each rank has started. torch would wait half an hour for a dead one, and ignore Ctrl-C meanwhile.
        for rank, (process, link) in enumerate(self._ranks, start=1):
            if not link.recv(1):
                raise UserError(f"rank {rank} ended with status {process.wait()} before it joined the others")
        threading.Thread(target=self._exit_with_lost_rank, daemon=True).start()
        _meet(self._meeting)

    def _exit_with_lost_rank(self) -> None:
        """Exits if a rank ends before the process group has formed, which nothing else would notice."""
        from hf_paged.distributed.tp_group import TPGroup

        links = [link for _, link in self._ranks]
        with suppress(OSError, ValueError):  # `stop` has closed them.
            lost = links.index(select(links, [], [])[0][0])
            if not self._is_stopping and not TPGroup.has_formed:
                print(f"hf-paged: error: rank {lost + 1} ended before the ranks had connected", file=sys.stderr)
                os._exit(1)

    def stop(self) -> None:
        self._is_stopping = True
        for _, link in self._ranks:
            link.close()
        for process, _ in self._ranks:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            process.kill()
            process.wait()
        if self._meeting:
            rmtree(self._meeting, ignore_errors=True)


def _run_started_rank(num_shard: int, load: Callable[[int], Any]) -> int:
    link, meeting = socket.socket(fileno=int(os.environ[_LINK])), os.environ[_MEETING]
    # A service manager signals every process, and rank 0 needs this one until its requests are done.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=partial(_exit_with_rank_zero, link, meeting), daemon=True).start()
    from hf_paged.distributed.launch import rank_starter
    from hf_paged.distributed.tp_group import TPGroup

    def join() -> None:
        link.send(b"!")
        _meet(meeting)

    rank_starter.set(join)
    try:
        return _take_part(load(num_shard), lambda _: 0)
    except Exception:
        if not TPGroup.has_formed:
            raise
        return 1  # Rank 0 has been told the cause, and reports it.


def _exit_with_rank_zero(link: socket.socket, meeting: str) -> None:
    with suppress(OSError):
        link.recv(1)  # Nothing is ever sent: it returns when rank 0 closes its end, or dies.
    rmtree(meeting, ignore_errors=True)
    os._exit(0)


def _meet(folder: str) -> None:
    """Forms the process group through a file, because a port might be taken or left open."""
    from torch import distributed

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    distributed.init_process_group("gloo", Path(folder, "store").as_uri(), rank=rank, world_size=size)
