"""The steps of run.py, and how they share its time. It imports no dependency."""

import time
from collections.abc import Sequence

# Each step is a function of its name in this module. The most wanted figures come first.
STEPS = {
    "machine": "machine",
    "tiny-export": "exporting",
    "launches": "launch_count",
    "decoders": "decoding",
    "races": "sanitizer",
    "correctness": "correctness",
    "bandwidth": "machine",
    "decode": "decoding",
    "timings": "products",
    "profile": "decoding",
    "steps": "decoding",
    "gptq": "quantizing",
    "transformers": "peers",
    "experts": "experts",
    "grids": "products",
    "export": "exporting",
}
# These time nothing, so they share the GPU.
SIDE_BY_SIDE = ("tiny-export", "launches", "decoders", "races", "correctness")

SECONDS = 570  # This leaves half a minute of ten to delete the models.
_SHARES = {
    "machine": 60,  # This is mostly for loading libraries from a cold disk, and no step runs if it fails.
    "side by side": 150,
    "bandwidth": 10,
    "decode": 80,
    "timings": 45,
    "profile": 30,
    "steps": 20,
    "gptq": 60,
    "transformers": 35,
    "experts": 15,
    "grids": 25,
    "export": 60,  # It is last, and so gets more of what the others leave than any of them.
}


class Schedule:
    """Each stage may use its share of the time that is left, so what one leaves goes to the later ones."""

    def __init__(self, names: Sequence[str], patience: float) -> None:
        self.patience = patience
        self._deadline = time.monotonic() + SECONDS * patience
        self._shares = {stage: share for stage, share in _SHARES.items() if stage in (*names, "side by side")}

    def take(self, stage: str) -> float:
        """Return the seconds for a stage, which begins now."""
        fraction = self._shares[stage] / sum(self._shares.values())
        del self._shares[stage]
        return (self._deadline - time.monotonic()) * fraction
