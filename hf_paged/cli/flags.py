"""Flags that several commands take."""

import argparse
import re
from typing import TYPE_CHECKING, Literal

from hf_paged.cli.loading import DTYPES, KV_CACHE_DTYPES, SCHEMES
from hf_paged.cli.parsing import UserError

if TYPE_CHECKING:
    from hf_paged.config import PagedConfig


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, not {text!r}")
    return int(text)


def add_model_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("model and cache")
    group.add_argument("--model", required=True, metavar="NAME", help="a name on the Hub, or a folder")
    group.add_argument("--dtype", choices=DTYPES, default="auto", help="default: auto, the checkpoint's own")
    add_quantize_flag(group)
    group.add_argument("--kv-cache-dtype", choices=KV_CACHE_DTYPES, help="round the cached keys and values to 8 bits")
    group.add_argument(
        "--cache-memory",
        type=_size_or_fraction,
        metavar="SIZE",
        help="the cache's cap: a size such as 2GiB, or a fraction of free memory such as 0.5",
    )
    group.add_argument("--max-sequences", type=positive_int, metavar="N", help="the most sequences in one step")
    return group


def add_quantize_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--quantize", choices=SCHEMES, help="round the weights to 8 or 4 bits while they load")


def paged_config(
    arguments: argparse.Namespace, frozen_weights: bool, speculation: Literal["auto", "off"]
) -> "PagedConfig":
    from hf_paged.config import PagedConfig

    try:
        return PagedConfig(
            cache_memory=arguments.cache_memory,
            max_sequences=arguments.max_sequences or PagedConfig.max_sequences,
            frozen_weights=frozen_weights,
            speculation=speculation,
            kv_cache_dtype=arguments.kv_cache_dtype,
        )
    except ValueError as error:
        raise UserError(in_flag_terms(error)) from error


def in_flag_terms(reason: object) -> str:
    """Rewrites an engine's message, which names `PagedConfig`'s fields, to name the command's flags."""
    return re.sub("(num_blocks or )?cache_memory", "--cache-memory", str(reason))


def _size_or_fraction(text: str) -> str | float:
    try:
        return float(text)
    except ValueError:
        return text
