"""Scores a compressed-tensors folder in float32 transformers, with none of qtool's code."""

import math
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from texts import Windows, digest
from torch import Tensor
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, PreTrainedModel, logging

GROUP_SIZE = 32
LEVELS = 16
CHUNK = 128  # positions whose logits are held at once


def load(folder: str, **options: object) -> PreTrainedModel:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    if wrong := [*report["missing_keys"], *report["unexpected_keys"]]:
        raise ValueError(f"{folder} has missing or unexpected tensors, such as {wrong[0]}.")
    return model


def most_levels(weight: Tensor) -> int:
    """The most distinct values in any group of every seventh row."""
    groups = weight[::7].reshape(-1, GROUP_SIZE).sort().values
    return int((groups.diff() != 0).sum(1).max()) + 1


def off_grid(model: PreTrainedModel) -> list[str]:
    """The blocks' linears that int4 in groups of 32 cannot hold."""
    return [
        name
        for name, module in model.base_model.named_modules()
        if isinstance(module, torch.nn.Linear) and most_levels(module.weight) > LEVELS
    ]


def hidden_states(model: PreTrainedModel, windows: Windows) -> Tensor:
    """The head's input at every position that has a next token."""
    outputs = (model.base_model(torch.tensor([ids[:-1]]), use_cache=False) for ids in windows)
    return torch.cat([output.last_hidden_state[0] for output in outputs])


def reference(original: str, domains: dict[str, Windows], cache: Path) -> dict[str, Tensor]:
    """The original's head and hidden states, which give its logits and are far smaller."""
    weights = [(file.name, file.stat().st_mtime_ns) for file in sorted(Path(original).glob("*.safetensors"))]
    path = cache / f"reference-{digest([original, weights, domains])}.safetensors"
    if not path.exists():
        model = load(original)
        head = model.get_output_embeddings().weight
        probe = next(iter(domains.values()))[0][:9]
        logits = model(torch.tensor([probe[:-1]])).logits[0]
        if not torch.allclose(logits, hidden_states(model, [probe]) @ head.T, atol=1e-3):
            raise ValueError("This model scales, caps or biases its logits, which the evaluator does not.")
        tensors = {f"states.{name}": hidden_states(model, windows) for name, windows in domains.items()}
        save_file(tensors | {"head": head}, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return load_file(path)


def compare(model: PreTrainedModel, windows: Windows, their_states: Tensor, their_head: Tensor) -> dict:
    targets = torch.tensor([token for ids in windows for token in ids[1:]])[:, None]
    columns = (hidden_states(model, windows), their_states, targets)
    kl = agreed = loss = their_loss = 0.0
    for ours, theirs, target in zip(*(column.split(CHUNK) for column in columns), strict=True):
        p = (theirs @ their_head.T).log_softmax(-1)
        q = model.get_output_embeddings()(ours).log_softmax(-1)
        agreed += int((p.numpy().argmax(1) == q.numpy().argmax(1)).sum())
        loss -= float(q.gather(1, target).sum())
        their_loss -= float(p.gather(1, target).sum())
        kl -= float(q.sub_(p).mul_(p.exp_()).sum())
    if not math.isfinite(kl):
        raise ValueError("The logits are not finite.")
    return {
        "kl": kl / len(targets),
        "top1_agreement": agreed / len(targets),
        "perplexity": math.exp(loss / len(targets)),
        "reference_perplexity": math.exp(their_loss / len(targets)),
    }


@torch.no_grad()
def score(folder: str, original: str, domains: dict[str, Windows], cache: Path) -> dict:
    logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "You passed `quantization_config`")
    theirs = reference(original, domains, cache)
    model = load(folder, quantization_config=CompressedTensorsConfig(dequantize=True))
    return {
        "off_grid": off_grid(model),
        "scores": {
            name: compare(model, windows, theirs[f"states.{name}"], theirs["head"])
            for name, windows in domains.items()
        },
    }
