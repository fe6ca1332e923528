"""The running batch. A step is: schedule, run, choose tokens, record."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hf_paged.decoding.choice import Ask, Pick, choose
from hf_paged.engine.job import Call, Job
from hf_paged.engine.plan import Counters, Group, Plan
from hf_paged.engine.scheduler import Scheduler


class RunningBatch:
    """For one thread at a time. Its jobs are the truth: after any upset the rest is rebuilt from their tokens."""

    def __init__(self, call: Call, counters: Counters) -> None:
        self.runner = call.runner
        self.autocast = call.model.autocast
        self.fingerprint = call.fingerprint
        self.scheduler = Scheduler(call.limits, counters)
        self.jobs: dict[Group, Job] = {}
        self.has_shrunk = False
        self.call: Call | None = None
        self._needs_inference_mode = False
        self._max_blocks = 0  # What all jobs together could come to hold.
        self._wanted_blocks = 0
        # Set while the state is in flux, so an interrupt leaves it set. One may have cut the last release short, too.
        self._is_torn = bool(call.runner.cache.nbytes)
        self._advancing: Job | None = None

    def add(self, call: Call, job: Job) -> None:
        self.repair()
        self._is_torn = True
        self.call = call
        self._needs_inference_mode |= call.model.needs_inference_mode
        self.jobs[job.group] = job
        self._max_blocks += job.max_blocks
        self.scheduler.add(job.group)
        self._is_torn = False

    def abort(self, job: Job) -> None:
        self.repair()
        self._is_torn = True
        if job.group in self.jobs:
            self._retire(job)
        self._is_torn = False

    def rest(self) -> None:
        """Let go of the model, and of what was swapped out, while there is nothing to do."""
        self.call, self._needs_inference_mode = None, False
        self.runner.cache.drop_all_swapped()

    def step(self) -> bool:
        """Returns whether the model ran without an error."""
        self.repair()
        if not self.jobs:
            return True
        assert self.call
        model = self.call.model
        self._is_torn = True
        plan = self.scheduler.schedule()
        for group in plan.rejected:
            error = torch.OutOfMemoryError("memory ran out, and what is left cannot hold this request even alone")
            self._retire(self.jobs[group], error)
        try:
            with torch.inference_mode(self._needs_inference_mode), model.modes():
                self.runner.follow_streams()
                self._grow_cache()
                logits = self.runner.run(model, plan, self._embeddings(plan))
                self.scheduler.counters.steps += 1
                self.scheduler.counters.computed_tokens += plan.num_tokens
                if logits is not None and any(group.scores_prompt for group in self.scheduler.running):
                    logits = self._score_prompts(plan, logits)
                if logits is not None and plan.choosing:
                    self._choose_tokens(plan.choosing, logits)
        except Exception as error:
            if not (_is_out_of_memory(error) and self._shrink(plan)):
                for group in {chunk.group for chunk in plan.chunks} or list(self.jobs):
                    if group in self.jobs:
                        self.jobs[group].finish(error)
        else:
            self._is_torn = False
        return not self._is_torn

    def repair(self) -> None:
        """After a step that was cut short, trust no block: everyone computes their tokens again."""
        if not self._is_torn:
            return
        if self._advancing:
            self._advancing.finish(RuntimeError("the step that was recording this request's token was interrupted"))
            self._advancing = None
        self.jobs = {group: job for group, job in self.jobs.items() if not job.is_done}
        self._max_blocks = sum(job.max_blocks for job in self.jobs.values())
        self.runner.cache.release()
        self.scheduler = Scheduler(self.scheduler.limits, self.scheduler.counters)
        for group in self.jobs:
            group.forget_blocks()
            self.scheduler.add(group)
        self._is_torn = False

    def _grow_cache(self) -> None:
        cache, pool = self.runner.cache, self.scheduler.pool
        if pool.num_touched > cache.num_blocks:
            # Host memory costs nothing until it is written, so there we can spare most of the copying.
            expected = self._max_blocks if cache.layers[0].is_cpu else 0
            self._wanted_blocks = min(pool.num_blocks, max(2 * cache.num_blocks, pool.num_touched, expected))
            cache.grow(self._wanted_blocks)

    def _shrink(self, plan: Plan) -> bool:
        """Lower a limit so that the next try needs less memory. Returns whether there was one to lower."""
        limits, num_held = self.scheduler.limits, self.runner.cache.num_blocks
        widest = max((len(chunk.group.sequences) for chunk in plan.chunks), default=1)
        if self.scheduler.pool.num_touched > num_held:
            limits = replace(limits, num_blocks=self._wanted_blocks * 3 // 4)
        elif plan.num_tokens > widest:
            budget = plan.num_tokens // 2
            limits = replace(limits, max_batch_tokens=budget, max_sequences=min(limits.max_sequences, budget))
        else:
            limits = replace(limits, num_blocks=num_held * 3 // 4)
        self.scheduler.limits, self.has_shrunk = limits, True
        return limits.num_blocks > 0

    def _embeddings(self, plan: Plan) -> list[tuple[int, Tensor]]:
        runs, row = [], 0
        for group, sequence, start, end, draft, _ in plan.chunks:
            if (job := self.jobs[group]).has_embeddings:
                given = job.decoder.prompts[sequence.prompt_index].embeddings
                if given is not None and start < len(given):
                    runs.append((row, given[start:end]))
            row += end - start + len(draft)
        return runs

    def _score_prompts(self, plan: Plan, logits: Tensor) -> Tensor:
        """Record the prompts' log-probabilities, and return the rows from which tokens are to be chosen."""
        for_choice = []
        for chunk, rows in zip(plan.chunks, logits.split([chunk.num_logits for chunk in plan.chunks]), strict=True):
            if chunk.group.scores_prompt:
                targets = rows.new_tensor(chunk.sequence.tokens[chunk.start + 1 : chunk.end + 1], dtype=torch.int64)
                losses = cross_entropy(rows[: len(targets)], targets, reduction="none")
                self.jobs[chunk.group].prompt_logprobs[chunk.start :] = losses.neg().tolist()
                rows = rows[len(targets) :]
                chunk.group.scores_prompt = not len(rows)
            for_choice.append(rows)
        return torch.cat(for_choice)

    def _choose_tokens(self, groups: list[Group], logits: Tensor) -> None:
        """One round, and one more for as long as some draft's guesses keep coming true."""
        turns, row = [], 0
        for group in groups:
            turns.append((self.jobs[group], row))
            row += len(group.sequences) + len(group.draft)
        while turns:
            rows = [first + source for job, first in turns for source in job.decoder.sources]
            is_whole = len(rows) == len(logits) and rows == list(range(len(rows)))
            round_logits = logits if is_whole else logits[rows]
            asks: list[Ask] = []
            spans = []
            for job, _ in turns:
                first = len(asks)
                asks += self._ask(job, round_logits, first)
                spans.append(slice(first, len(asks)))
            picks = choose(self.runner.ops, round_logits, asks)
            turns = [
                (job, first + 1)
                for (job, first), span in zip(turns, spans, strict=True)
                if not job.is_done and self._advance(job, picks[span])
            ]

    def _ask(self, job: Job, logits: Tensor, first_row: int) -> list[Ask]:
        try:
            return job.decoder.ask(logits, first_row)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) and len(self.scheduler.running) > 1:
                raise
            self._retire(job, error)
            return [Ask()] * len(job.decoder.sources)

    def _advance(self, job: Job, picks: list[Pick]) -> bool:
        """Record the job's tokens. Returns whether the step has already computed the logits that follow them."""
        group, decoder = job.group, job.decoder
        self._advancing = job
        try:
            continuations = decoder.advance(picks)
        except Exception as error:
            self._retire(job, error)
            continuations = []
        was_guessed = False
        if continuations:
            self.scheduler.branch(group, continuations)
            was_guessed = bool(group.draft) and group.draft.pop(0) == continuations[0][1]
            if was_guessed:
                group.sequences[0].num_computed += 1
            elif job.lookup:
                room = decoder.settings.max_new_tokens - decoder.num_steps - 1
                group.draft = job.lookup.draft(group.sequences[0].tokens, room)
            job.report_step()
        elif not job.is_done:
            self._retire(job)
        self._advancing = None
        return was_guessed

    def _retire(self, job: Job, error: BaseException | None = None) -> None:
        self.scheduler.remove(job.group)
        self._max_blocks -= job.max_blocks
        job.finish(error)
        del self.jobs[job.group]


def _is_out_of_memory(error: Exception) -> bool:
    is_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_host or isinstance(error, torch.OutOfMemoryError | MemoryError)
