"""A runner whose logits a test dictates."""

import torch

from qtool.runtime.runners.base import ArtifactRunner


class Scripted(ArtifactRunner):
    """Says the given tokens in turn."""

    vocab_size, max_seq_length = 512, 256

    def __init__(self, tokens, height=1.0):
        self.tokens, self.height = iter(tokens), height

    def forward(self, tokens, input_pos):
        return self.height * torch.eye(self.vocab_size)[next(self.tokens)][None]


def tokens(result):
    return [sample["tokens"] for sample in result["samples"]]
