"""Adding guesses to a step. The step keeps one only if it is the token that it would have chosen anyway."""

from collections.abc import Iterable

from hf_paged.decoding.grammar.matching import Position
from hf_paged.decoding.ngram_drafter import MAX_SAMPLES, Guess, NGramDrafter
from hf_paged.decoding.prompt_lookup import PromptLookup
from hf_paged.decoding.sampler import Sampler
from hf_paged.decoding.strategy import OutputRow
from hf_paged.engine.request_state import RequestState
from hf_paged.models.inspection import has_global_hooks
from hf_paged.runner.assistant import Assistant, AssistantPool, Draft
from hf_paged.runner.runner import Runner
from hf_paged.runner.spare_rows import MAX_ROWS, row_costs
from hf_paged.scheduling.output import SchedulerOutput
from hf_paged.scheduling.scheduler import Scheduler

Ready = dict[int, RequestState]  # The requests that could take a draft, by the index of their chunk.
Drafts = dict[int, list[int]]  # By the same index.

# A step with guesses overlaps neither neighbour, so the device waits for the host twice. The guesses must promise this
# many more tokens a row to make up for that.
_MIN_GAIN_OVER_OVERLAP = 0.5


class Speculator:
    """Drafts come after the step has been scheduled, so they get only the tokens and blocks that nobody needs."""

    def __init__(self) -> None:
        self._is_asked = False  # Whether a request has asked for drafts, and so gets them in a full step too.
        self._pools: dict[Runner, AssistantPool] = {}

    def add(self, request: RequestState) -> None:
        self._is_asked |= isinstance(request.drafter, PromptLookup | Assistant)

    def clear(self) -> None:
        for pool in self._pools.values():
            pool.release()
        self._is_asked, self._pools = False, {}

    def add_drafts(self, scheduler: Scheduler[RequestState], output: SchedulerOutput[RequestState]) -> None:
        if output.num_tokens >= MAX_ROWS and not self._is_asked:
            return
        ready = _ready(output)
        if self._is_asked:
            _attach(_looked_up(ready), scheduler, output)
            _attach(self._assisted(ready, scheduler, output.num_tokens), scheduler, output)
        could_overlap = all(chunk.group.runs_ahead for chunk in output.chunks)
        _attach(_in_spare_rows(ready, output.num_tokens, could_overlap), scheduler, output)

    def _assisted(self, ready: Ready, scheduler: Scheduler[RequestState], num_rows: int) -> Drafts:
        if self._pools:
            running = {request.strategy for request in scheduler.running}
            for runner in [runner for runner, pool in self._pools.items() if not pool.keep_only(running)]:
                self._pools.pop(runner).release()
        share = (scheduler.limits.max_batch_tokens - num_rows) // max(1, len(ready))
        batches: dict[Runner, dict[int, Draft]] = {}
        for index, request in ready.items():
            if isinstance(assistant := request.drafter, Assistant) and isinstance(request.strategy, Sampler):
                if assistant.runner not in self._pools:
                    self._pools[assistant.runner] = AssistantPool(assistant)
                limit = min(assistant.num_tokens, request.room_for_draft(), share)
                draft = Draft(request.strategy, limit, assistant.min_confidence)
                batches.setdefault(assistant.runner, {})[index] = draft
        for runner, batch in batches.items():
            self._pools[runner].fill(list(batch.values()), sum(ready[index].max_blocks for index in batch))
        return {index: draft.token_ids for batch in batches.values() for index, draft in batch.items()}


def share_samples(requests: Iterable[RequestState]) -> None:
    """Let those of a call's requests that have the same prompt draft from each other's answers."""
    by_prompt: dict[bytes, list[OutputRow]] = {}
    for request in requests:
        if isinstance(request.drafter, NGramDrafter):
            samples = by_prompt.setdefault(request.sequences[0].tokens.tobytes(), [])
            samples += request.strategy.outputs[: MAX_SAMPLES - len(samples)]
            request.drafter.samples = samples


def expects_drafts(output: SchedulerOutput[RequestState]) -> bool:
    """While this step runs: whether the next is likely to get guesses, for which it must wait for this one's tokens."""
    if output.num_tokens >= MAX_ROWS:
        return False
    return bool(_in_spare_rows(_ready(output), output.num_tokens, could_overlap=True, num_skipped=1))


def _ready(output: SchedulerOutput[RequestState]) -> Ready:
    # A request's rows get their tokens together, so a guess at one of several would gain nothing.
    return {
        index: request
        for index, (request, _, _, _, _, num_logits) in enumerate(output.chunks)
        if request.drafter and num_logits and request.num_steps and len(request.strategy.sources) == 1
    }


def _in_spare_rows(ready: Ready, num_rows: int, could_overlap: bool, num_skipped: int = 0) -> Drafts:
    """The likeliest guesses of all requests, as far as they are worth their rows. Each request's first `num_skipped`
    are left out."""
    if not ready or num_rows >= MAX_ROWS:
        return {}
    model = next(iter(ready.values())).snapshot.model
    # A global hook can come at any time without changing the model's fingerprint.
    if has_global_hooks() or model.runs_callers_code:
        return {}
    costs = row_costs(model, max(len(request.sequences[0].tokens) for request in ready.values()))
    offers = []
    for index, request in ready.items():
        if isinstance(request.drafter, NGramDrafter):
            limit = min(MAX_ROWS - num_rows, request.room_for_draft())
            guesses = request.drafter.draft(request.sequences[0].tokens, limit, costs.per_row)
            if position := _position(request):
                forced = [Guess(token_id, 1.0) for token_id in position.forced_tokens()[:limit]]
                guesses = forced or guesses[: position.num_allowed([guess.token_id for guess in guesses])]
            offers += [(chance, index, token_id) for token_id, chance in guesses[num_skipped:]]
    # Chances fall along a draft and the sort is stable, so each request gets the start of its own.
    offers.sort(key=lambda offer: -offer[0])
    chances = [chance for chance, _, _ in offers]
    count = costs.num_worthwhile(num_rows, chances)
    if could_overlap and sum(chances[:count]) < _MIN_GAIN_OVER_OVERLAP * num_rows:
        return {}
    drafts: Drafts = {}
    for _, index, token_id in offers[:count]:
        drafts.setdefault(index, []).append(token_id)
    return drafts


def _position(request: RequestState) -> Position | None:
    """Where the request's one row that is still going stands in its grammar."""
    positions = request.strategy.positions
    return next(filter(None, positions.rows), None) if positions else None


def _looked_up(ready: Ready) -> Drafts:
    return {
        index: request.drafter.draft(request.sequences[0].tokens, request.room_for_draft())
        for index, request in ready.items()
        if isinstance(request.drafter, PromptLookup)
    }


def _attach(drafts: Drafts, scheduler: Scheduler[RequestState], output: SchedulerOutput[RequestState]) -> None:
    for index, draft in drafts.items():
        request = output.chunks[index].group
        if position := _position(request):
            draft = draft[: position.num_allowed(draft)]
        eos_ids = request.strategy.params.eos_ids
        end = next((place for place, token_id in enumerate(draft) if token_id in eos_ids), len(draft))
        scheduler.add_draft(output, index, draft[:end])  # Nothing follows an EOS, so it needs no row.
