"""The progress bar of a long call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
from transformers.utils.logging import is_progress_bar_enabled

from hf_paged.engine.core_client import CoreClient

_DELAY_SECONDS = 2.0  # A shorter call shows nothing.


class _Bar(tqdm):
    monitor_interval = 0  # The steps redraw it, so it needs no thread.


@contextmanager
def progress_bar(client: CoreClient, total: int | None, unit: str) -> Iterator[Callable[[int], Any]]:
    """Gives a function that counts finished units. A batch's requests may all end at once, so it shows tokens too."""
    if not (client.shows_progress and is_progress_bar_enabled() and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    before = client.counters.computed_tokens

    def redraw() -> None:
        bar.set_postfix_str(f"{client.counters.computed_tokens - before:,} tokens", refresh=False)
        bar.update(0)

    with _Bar(total=total, unit=unit, delay=_DELAY_SECONDS, miniters=0, smoothing=0, leave=False) as bar:
        client.redraws.append(redraw)
        try:
            yield bar.update
        finally:
            client.redraws.remove(redraw)
