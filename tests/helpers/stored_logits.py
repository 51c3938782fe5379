"""What qtool itself computes from a folder of a family that only transformers' modules run."""

import torch

from qtool.models.opening import open_pretrained


def stored_logits(folder, ids):
    from qtool.models.transformers.stored_weights import StoredWeights

    cpu = torch.device("cpu")
    model = open_pretrained(folder)
    return model.skeleton(cpu).run(ids, StoredWeights(model, cpu))
