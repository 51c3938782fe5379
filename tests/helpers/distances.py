"""How far apart two models' logits are."""


def distance(logits, expected):
    """At the median position, because one rounding that flips moves all the positions after it."""
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
