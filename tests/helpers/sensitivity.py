"""linear:auto's predictions, for tests that hold them against the real divergence."""

import torch

from qtool.quantize.auto import sensitivity
from qtool.quantize.methods.interface import Recipe


def predicted_kl(model, units, scheme, sequences, method="rtn"):
    """The KL that quantizing each of the units alone should give."""
    with torch.inference_mode():
        samples = sensitivity.measure(
            model, units, sequences, gptq=method == "gptq", device=torch.device("cpu")
        )
    recipe = Recipe(scheme, method)
    return {unit: sum(sample.loss(recipe, torch.float32) for sample in own) for unit, own in samples.items()}
