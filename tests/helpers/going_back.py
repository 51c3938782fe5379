"""Calls that take an artifact past its rings, back in every way, and on to a second prompt."""

import random

import torch
from torch.testing import assert_close

from tests.helpers import families, tiny

CAPACITY = 1200  # The ring of a tiny model's window has 768 positions.

# Each run of calls starts at a position, and has calls of these lengths.
RUNS = [
    (0, [300, 1, 1]),
    (302, [800, 1, 1, 3]),  # The ring wraps, and position 302 goes out of its reach.
    (1102, [1, 20]),  # A ring goes back here for free, and a recurrent state has a snapshot.
    (1000, [1, 1]),  # A recurrent state returns to an earlier snapshot, and runs tokens again.
    (290, [5, 1]),  # A ring returns to its snapshot, and a recurrent state to the start.
    (296, [500, 400]),
    (20, [1, 2]),  # A ring returns to the start.
    (0, [1, 1, 30]),
]


def write(folder, name):
    """Write a tiny checkpoint of any family, which can hold CAPACITY tokens."""
    if name in families.NAMES:
        return families.write(folder, name, max_position_embeddings=CAPACITY)
    return tiny.family(folder, name, max_position_embeddings=CAPACITY)


@torch.no_grad()
def check(forward, folder):
    """Compare the logits of `forward(tokens, input_pos)` with transformers'. Each call has new tokens."""
    judge = families.load(folder)
    judge.set_attn_implementation("eager")  # The default leaves out Gemma 2's cap.
    choose = random.Random(0)
    sequence = []
    for start, lengths in RUNS:
        del sequence[start:]
        found = {}
        for length in lengths:
            ids = choose.choices(range(1, tiny.TOKENS), k=length)
            positions = torch.arange(length) + len(sequence)
            sequence += ids
            [found[len(sequence) - 1]] = forward(torch.tensor([ids]), positions)
        expected = judge(input_ids=torch.tensor([sequence]), use_cache=False).logits[0, list(found)]
        assert_close(torch.stack(list(found.values())), expected, atol=3e-3, rtol=0)
