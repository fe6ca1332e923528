"""Where a step's requests lie among its tokens and its rows of logits."""

from collections.abc import Iterator

from torch import Tensor

from hf_paged.engine.request_state import RequestState
from hf_paged.scheduling.output import Chunk, SchedulerOutput

# The requests that are to get a token, each with the row of the step's logits at which its own start.
Choosing = list[tuple[RequestState, int]]


def first_rows(output: SchedulerOutput[RequestState]) -> Iterator[tuple[Chunk, int]]:
    """Each chunk, with the place of its first token among the step's."""
    row = 0
    for chunk in output.chunks:
        yield chunk, row
        row += chunk.end - chunk.start + len(chunk.draft)


def embedded_rows(output: SchedulerOutput[RequestState]) -> list[tuple[int, Tensor]]:
    runs = []
    for (request, sequence, start, end, _, _), row in first_rows(output):
        if request.has_embeddings:
            given = request.strategy.prompts[sequence.prompt_index].embeddings
            if given is not None and start < len(given):
                runs.append((row, given[start:end]))
    return runs


def rows_of_choice(output: SchedulerOutput[RequestState], num_rows: int) -> Choosing:
    if num_rows == len(output.choosing) and not output.scored:  # A row each.
        return list(zip(output.choosing, range(num_rows), strict=True))
    firsts: dict[RequestState, int] = {}
    end_row = 0
    for chunk in output.chunks:
        end_row += chunk.num_logits
        firsts.setdefault(chunk.group, end_row - 1 - len(chunk.draft))  # Those before are only scored.
    return [(request, firsts[request]) for request in output.choosing]


def number_rows(output: SchedulerOutput[RequestState]) -> None:
    """Tell each sequence where its token lies among this step's. The step before must have been recorded."""
    row = 0
    for _, sequence, _, _, _, num_logits in output.chunks:
        sequence.newest_row = row
        row += num_logits
