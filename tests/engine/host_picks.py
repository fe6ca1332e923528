"""The device's choice of tokens, made by the CPU's `choose`, so that steps overlap on any backend."""

from array import array
from dataclasses import replace
from itertools import count

import torch

from hf_paged.decoding.choice import choose
from hf_paged.engine import overlap


def pick_on_host(monkeypatch):
    tables, numbers = {}, count()

    def pick_table(queries, vocab_size):
        tables[number := next(numbers)] = [
            replace(query, penalized=None if query.penalized is None else query.penalized[:]) for query in queries
        ]
        return array("i", [number])

    def pick(ops, logits, table, newest):
        queries = tables.pop(int(table))
        for query in queries:
            if query.newest_row >= 0:
                query.penalized.append(int(newest[query.newest_row]))
                query.newest_row = -1
        picks = choose(ops, logits, queries)
        token_ids = torch.tensor([x.token_ids[0] for x in picks], dtype=torch.int32, device="cpu")
        logprobs = torch.tensor([x.scores[0] - x.logsumexp for x in picks], dtype=torch.float32, device="cpu")
        return torch.stack((token_ids, logprobs.view(torch.int32)), dim=1)

    monkeypatch.setattr(overlap, "can_pick", lambda ops, queries: True)
    monkeypatch.setattr(overlap, "pick_table", pick_table)
    monkeypatch.setattr(overlap, "pick", pick)
