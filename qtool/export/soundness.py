"""Whether a checkpoint survives the rounding of its activations, which no error of its weights shows.

A short text runs through it with and without that rounding. One branch is held at a time.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from qtool import memory
from qtool.export import baseline
from qtool.kernels import Backend, reference
from qtool.models.config import EMBEDDING, FINAL_NORM, HEAD
from qtool.models.layers import Branch, read_norm
from qtool.models.layout import branch_layouts
from qtool.models.pretrained import Pretrained
from qtool.models.rope import rope_tables
from qtool.progress import Progress, counted
from qtool.spec import Scheme
from qtool.weight import Weight, dense, round_activations, row_chunks


def applies(schemes: Mapping[str, Scheme]) -> bool:
    return any(scheme.activations for scheme in schemes.values())


def _embed(model: Pretrained, ids: Tensor) -> Tensor:
    x, start = torch.empty(len(ids), model.config.hidden), 0
    for chunk in model.checkpoint.chunks(model.stored_name(f"{EMBEDDING}.weight")):
        if (inside := (ids >= start) & (ids < start + chunk.shape[0])).any():
            x[inside] = dense(chunk[ids[inside] - start])
        start += chunk.shape[0]
    return x * model.config.embedding_gain


def _logits(model: Pretrained, plain: Tensor, rounded: Tensor) -> Tensor:
    def product(w: Weight) -> Tensor:
        x = (
            rounded
            if isinstance(w, Tensor)
            else round_activations(rounded, w.scheme.activations, w.input_scale)
        )
        return torch.stack([plain, x]) @ dense(w).T

    chunks = model.checkpoint.chunks(model.stored_name(f"{HEAD}.weight"))
    y = torch.cat([product(chunk[rows]) for chunk in chunks for rows in row_chunks(chunk.shape)], -1)
    return reference.rescale(y, model.config.logit_gain, model.config.logit_cap)


@torch.no_grad()
def check(model: Pretrained, progress: Progress) -> dict[str, float]:
    """Refuses a ruined model. Returns what was measured, which is nothing where no activation is rounded."""
    if not applies(model.schemes):
        return {}
    config, backend = model.config, Backend(baseline.CPU, model.checkpoint.dtype, fused=False)
    tokens, positions = baseline.probe_calls(model, config.max_positions)[0]
    tables = rope_tables(config, len(positions)).split(len(positions))
    plain = rounded = _embed(model, tokens[0])
    for layout in counted(progress, "Checking", branch_layouts(config)):
        branch = Branch(config, layout, model.checkpoint, backend, len(positions))
        rounded = branch(rounded, positions, tables[layout.rope])
        with baseline.unrounded(branch):
            plain = branch(plain, positions, tables[layout.rope])
        del branch
        memory.release()
    norm = read_norm(config, FINAL_NORM, model.checkpoint, backend)
    return {"rounding_kl": baseline.check_rounding(*_logits(model, norm(plain), norm(rounded)))}
