"""Scores a quantized folder in float32 transformers, with none of qtool's code."""

import math
import warnings
from collections.abc import Iterator
from pathlib import Path

import split_experts
import torch
from compressed_tensors.compressors import ModelCompressor
from safetensors.torch import load_file, save_file
from texts import Windows, digest
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    CompressedTensorsConfig,
    PreTrainedModel,
    logging,
)

GROUP_SIZE = 32
LEVELS = 16
CHUNK = 128  # positions whose logits are held at once


def load(folder: str, *, quantized: bool) -> PreTrainedModel:
    config = AutoConfig.from_pretrained(folder)
    source: str | None = folder
    options = {}
    rounds_inputs = False
    if quantized and config.model_type in split_experts.FAMILIES:
        del config.quantization_config
        source = None
        options = {"config": config, "state_dict": split_experts.float_tensors(Path(folder))}
    elif quantized and config.quantization_config["quant_method"] == "compressed-tensors":
        # A model that is dequantized as it loads would not round its activations.
        groups = config.quantization_config["config_groups"].values()
        rounds_inputs = any(group.get("input_activations") for group in groups)
        options = {"quantization_config": CompressedTensorsConfig(dequantize=not rounds_inputs)}
    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        source, dtype=torch.float32, output_loading_info=True, **options
    )
    if wrong := [*report["missing_keys"], *report["unexpected_keys"]]:
        raise ValueError(f"{folder} has missing or unexpected tensors, such as {wrong[0]}.")
    if rounds_inputs:
        ModelCompressor.from_compression_config(model.config.quantization_config).decompress_model(model)
        model.base_model.layers.float()  # It unpacks them as bfloat16.
    return model


def most_levels(weight: Tensor) -> int:
    """The most distinct values in any group of every seventh row."""
    groups = weight[::7].reshape(-1, GROUP_SIZE).sort().values
    return int((groups.diff() != 0).sum(1).max()) + 1


def matrices(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """The blocks' linears and experts, each as [outputs, inputs]. A router is not a `Linear`."""
    for name, module in model.base_model.named_modules():
        if isinstance(module, torch.nn.Linear):
            yield name, module.weight
        elif name.endswith(".experts"):
            for leaf, stacked in module.named_parameters(recurse=False):
                for expert, weight in enumerate(stacked if stacked.dim() == 3 else []):
                    yield f"{name}.{expert}.{leaf}", weight.T if module.is_transposed else weight


def off_grid(model: PreTrainedModel) -> list[str]:
    """The matrices that int4 in groups of 32 cannot hold."""
    return [name for name, weight in matrices(model) if most_levels(weight) > LEVELS]


def hidden_states(model: PreTrainedModel, windows: Windows) -> Tensor:
    """The head's input at every position that has a next token, divided by any divisor of the logits."""
    outputs = (model.base_model(torch.tensor([ids[:-1]]), use_cache=False) for ids in windows)
    states = torch.cat([output.last_hidden_state[0] for output in outputs])
    return states / getattr(model.config, "logits_scaling", 1)


def reference(original: str, domains: dict[str, Windows], cache: Path) -> dict[str, Tensor]:
    """The original's head and hidden states, which give its logits and are far smaller."""
    weights = [(file.name, file.stat().st_mtime_ns) for file in sorted(Path(original).glob("*.safetensors"))]
    path = cache / f"reference-{digest([original, weights, domains])}.safetensors"
    if not path.exists():
        model = load(original, quantized=False)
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
    model = load(folder, quantized=True)
    return {
        "off_grid": off_grid(model),
        "scores": {
            name: compare(model, windows, theirs[f"states.{name}"], theirs["head"])
            for name, windows in domains.items()
        },
    }
