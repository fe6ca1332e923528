"""What travels with a step besides its tokens."""

from array import array

import pytest
import torch

from hf_paged.scheduling.output import Chunk, SchedulerOutput
from hf_paged.scheduling.sequence import Sequence
from tests.tiny import model_pair


@pytest.mark.parametrize("unknown", [(0, 1, 2), (0, 1), (0, 2), ()])
def test_unknown_tokens_come_from_the_newest_and_extra_values_come_back(unknown):
    stock, paged = model_pair()
    snapshot, tokens = paged.engine.snapshot(), [7, 8, 9]
    output = SchedulerOutput(num_tokens=3)
    for index, token in enumerate(tokens):
        sequence = Sequence(array("i", [] if index in unknown else [token]), b"")
        sequence.blocks.append(index)
        sequence.newest_row = 2 - index
        output.chunks.append(Chunk(None, sequence, 0, 1, [], 1))
    newest = torch.tensor([[9, 0], [8, 0], [7, 0]], dtype=torch.int32)[:, 0]
    with torch.no_grad():
        result = snapshot.runner.run(snapshot.model, output, 3, extra=array("i", [5, 6]), newest=newest)
        torch.testing.assert_close(result.logits, stock(torch.tensor(tokens)[:, None]).logits[:, 0])
    assert (result.extra.tolist(), result.extra.data_ptr() % 16) == ([5, 6], 0)
