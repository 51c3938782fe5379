"""Checks that an output holds the model that it was made from.

These compare a written output with its checkpoint. `api/verification.py` is another step, which measures
that checkpoint against the original. Here, `plain_torch.py` computes the logits that are expected, and
`logits.py` runs an artifact against them.
"""
