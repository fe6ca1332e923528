"""What `generate()` can return beside tokens and scores: hidden states, and the keys and values for stock's cache."""

from collections import defaultdict

from torch import Tensor

from hf_paged.decoding.strategy import DecodingStrategy
from hf_paged.runner.kv_cache import KeysAndValues, PagedKVCache
from hf_paged.scheduling.output import Chunk
from hf_paged.scheduling.sequence import Sequence


class HiddenStates:
    """Each tensor has a layer's states at some tokens, as `[..., 1, tokens, features]`."""

    def __init__(self) -> None:
        self.prompts: dict[int, dict[int, list[Tensor]]] = defaultdict(dict)  # By prompt, then by first position.
        self.steps: dict[int, dict[int, list[Tensor]]] = defaultdict(dict)  # By step from 1, then by row.

    def record(self, chunk: Chunk, first_row: int, layers: tuple[Tensor, ...], strategy: DecodingStrategy) -> None:
        """After a preemption the same tokens come again, perhaps in other chunks."""
        end_row = first_row + chunk.end - chunk.start
        if not strategy.num_steps:
            known = self.prompts[chunk.sequence.prompt_index]
            for start, earlier in list(known.items()):
                if start >= chunk.start:
                    del known[start]
                else:
                    known[start] = [layer[..., : chunk.start - start, :] for layer in earlier]
            known[chunk.start] = [layer[..., first_row:end_row, :].clone() for layer in layers]
        elif chunk.num_logits:
            row = live_rows(strategy)[chunk.group.sequences.index(chunk.sequence)]
            self.steps[strategy.num_steps][row] = [layer[..., end_row - 1 : end_row, :].clone() for layer in layers]


class FinalKeys:
    """Each row's tokens but the last, and their keys and values. They are read just before its blocks are freed."""

    def __init__(self) -> None:
        self.rows: dict[int, tuple[list[int], KeysAndValues]] = {}

    def read_ended(
        self, cache: PagedKVCache, sequences: dict[int, tuple[Sequence, int]], strategy: DecodingStrategy, goes_on: bool
    ) -> None:
        """After a step. `sequences` has, for each row that was live in it, the sequence whose logits that row read and
        its length at the time."""
        for row in sequences.keys() - (live_rows(strategy) if goes_on else ()):
            sequence, end = sequences[row]
            start = max(sequence.past_len, sequence.num_freed * cache.layout.block_size)
            self.rows[row] = sequence.tokens[:end].tolist(), cache.read(sequence.blocks, start, end)


def live_rows(strategy: DecodingStrategy) -> list[int]:
    """The rows that are still going, in the order of `strategy.sources`. Beams have no outputs until they end."""
    if not strategy.outputs or strategy.params.pad_id is None:
        return list(range(len(strategy.sources)))
    return [row for row, output in enumerate(strategy.outputs) if output.finish_reason is None]
