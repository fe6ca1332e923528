"""The five systems by name."""

from hf_paged.bench.serving.baselines import OrcaScheduler, Reservation, StaticScheduler
from hf_paged.bench.serving.buddy import next_power_of_two
from hf_paged.bench.serving.errors import SetupError
from hf_paged.bench.serving.paged import PagedScheduler
from hf_paged.bench.serving.server import Server, WatchedScheduler
from hf_paged.bench.serving.workloads import MIN_TOKENS, Workload


def make_scheduler(server: Server, workload: Workload) -> WatchedScheduler:
    longest = server.max_length
    if longest < (least := workload.prefix_len + 2 * MIN_TOKENS):
        raise SetupError(f"this workload's requests take {least} tokens or more, not {longest}; raise --max-length")
    if server.kv_tokens < server.block_size:
        raise SetupError(f"{server.kv_tokens} KV slots are less than a block; give the cache more memory")
    # The paper shares only the prefixes that an operator declares, and keeps nothing between a chat's rounds.
    limits = server.limits(prefix_caching=workload.prefix_len > 0)
    if server.system == "paged":
        return PagedScheduler(limits)
    if server.system == "static":
        return StaticScheduler(limits, lambda *_: longest)
    reservations: dict[str, Reservation] = {
        "orca-max": lambda *_: longest,
        "orca-pow2": lambda prompt_len, output_len: min(prompt_len + next_power_of_two(output_len), longest),
        "orca-oracle": lambda prompt_len, output_len: prompt_len + output_len,
    }
    return OrcaScheduler(limits, reservations[server.system])
