"""A streamer, a logits processor and a stopping criterion that note what they are shown."""

import torch


class Recorder:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")

    def process(self, input_ids, scores):
        self.seen.append(input_ids.tolist())
        return scores + torch.arange(len(scores))[:, None].eq(1) * torch.arange(scores.shape[1]) / 20

    def stop(self, input_ids, scores, **kwargs):
        self.seen.append(input_ids.tolist())
        return input_ids.shape[1] >= 19 + 7  # One answer for the batch, as lm-eval gives.
