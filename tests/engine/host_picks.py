"""The device's choice of tokens, made by the CPU's `choose`, so that steps overlap on any backend."""

from array import array
from collections import Counter
from dataclasses import replace
from itertools import count

import torch

from hf_paged.decoding.choice import choose
from hf_paged.engine import overlap


def _count(query, token_id):
    query.newest_row = -1
    if query.penalized is not None:
        query.penalized = array("q", {*query.penalized, token_id})
    if query.counted is not None:
        counts = Counter(dict(zip(query.counted, query.counts, strict=True))) + Counter([token_id])
        query.counted, query.counts = array("i", counts), array("i", counts.values())


def pick_on_host(monkeypatch):
    tables, numbers = {}, count()

    def pick_table(queries, vocab_size):
        tables[number := next(numbers)] = [replace(query) for query in queries]
        return array("i", [number])

    def pick(ops, logits, table, newest):
        queries = tables.pop(int(table))
        for query in queries:
            if query.newest_row >= 0:
                _count(query, int(newest[query.newest_row]))
        picks = choose(ops, logits, queries)
        token_ids = torch.tensor([x.token_ids[0] for x in picks], dtype=torch.int32, device="cpu")
        logprobs = torch.tensor([x.scores[0] - x.logsumexp for x in picks], dtype=torch.float32, device="cpu")
        return torch.stack((token_ids, logprobs.view(torch.int32)), dim=1)

    monkeypatch.setattr(overlap, "can_pick", lambda ops: True)
    monkeypatch.setattr(overlap, "pick_table", pick_table)
    monkeypatch.setattr(overlap, "pick", pick)
