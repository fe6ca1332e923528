import torch

from hf_paged.distributed.messages import Message, Report, RowReport, decode, encode
from hf_paged.models.model_input import ModelInput
from hf_paged.scheduling.output import Counters


def test_a_message_reads_back_exactly():
    table = torch.tensor([[0.1, float("-inf")], [3.0, -0.0]])
    row = RowReport([-7], [0.1], [[(3, float("-inf"))]], "length", None, [])
    report = Report(0, 2**32 - 1, 1, True, [row], ([-0.5], []), scores=[table.T], error=("ValueError", "größe"))
    step = ModelInput(torch.arange(9).int(), 1, 1, 1, 1, embeddings=[(0, table.bfloat16())], swap_ins=[(1, [2], [3])])
    read = decode(encode(Message(Counters(steps=2**40), 1, 2, False, 3, [report], step)))
    assert (read.counters.steps, read.reports[0].rows, read.reports[0].error) == (2**40, [row], report.error)
    assert read.reports[0].token_scores == report.token_scores
    assert torch.equal(read.reports[0].scores[0], table.T)
    assert read.step.swap_ins == step.swap_ins
    torch.testing.assert_close(
        [read.step.indices, read.step.embeddings], [step.indices, step.embeddings], atol=0, rtol=0
    )
