"""Quantizes a tiny random model of any type that transformers has, and has transformers judge the folders."""

import json
import math
import re
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

from qtool import api
from qtool.models.opening import open_pretrained
from qtool.models.transformers.model import TransformersModel
from qtool.models.transformers.stored_weights import StoredWeights
from qtool.system.output import MANIFEST
from tests.helpers import architectures, tiny
from tests.helpers.shrinking import tiny_config

# A type that has a tower is built with it. Its text model is a type of its own.
_CLASSES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_ONLY_WITH_A_TOWER = (
    "glm4v",
    "glm4v_moe",
    "glm5_next",
    "idefics3",
    "kimi_k25",
    "qwen2_5_vl",
    "qwen2_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
)
TYPES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *_ONLY_WITH_A_TOWER})

ROUNDING = {"linear:int4": {"groupsize": 32}}
GPTQ = {"linear:int8-gptq": {"groupsize": 32, "calibration_limit": 2, "calibration_seq_length": 128}}
# In these types, the two streams attend to different keys once a sequence is longer than `index_topk`, and a
# few hundred tokens cannot average that out. So their sequences stay within it, as a released model's do.
_SPARSE_ATTENTION = ("deepseek_v32", "doge", "dots3_note_text", "glm_moe_dsa")
_SHORT_GPTQ = {"linear:int8-gptq": {"groupsize": 32, "calibration_limit": 16, "calibration_seq_length": 16}}

# These bound the error of a token's logits, as a share of their spread.
_SAME = 1e-3
_AT_4_BITS = 0.9  # Random weights amplify every error. Unrelated logits are off by 1.4.
_AT_8_BITS = 0.04
# Four more bits should leave a sixteenth of the error. A wrong fold of channel scales leaves far more.
_LEAST_GAIN_AT_8_BITS = 5
_MOST_PARAMETERS = 20_000_000
_CPU = torch.device("cpu")
_IDS = torch.tensor([tiny.IDS[:32]])


def write(folder, model_type):
    """Have transformers save a tiny random model, and return its folder."""
    model_class = getattr(transformers, _CLASSES[model_type])
    with torch.device("meta"):
        parameters = model_class(tiny_config(model_type)).num_parameters()
    assert parameters <= _MOST_PARAMETERS, f"It still has {parameters} parameters."
    torch.manual_seed(0)
    architectures.randomize(model_class(tiny_config(model_type))).save_pretrained(folder)
    return architectures.add_tokenizer(folder)


def load(folder):
    """Return transformers' model of a folder, which must have a place for each tensor and fill each place."""
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], f"{folder.name} lacks {sorted(report['missing_keys'])[:3]}"
    assert not report["unexpected_keys"], f"{folder.name} also has {sorted(report['unexpected_keys'])[:3]}"
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default attention leaves the cap out.
    return model


def tensors_of(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


@torch.no_grad()
def logits_of(model):
    return model(input_ids=_IDS, use_cache=False).logits[0]


def qtool_logits(folder):
    """Return the logits from qtool's own reading of a folder's codes and scales."""
    model = open_pretrained(folder)
    if isinstance(model, TransformersModel):
        return model.skeleton(_CPU).run(_IDS, StoredWeights(model, _CPU))[0]
    return tiny.logits(folder, _IDS[0].tolist())


def error(expected, found):
    """Return the median token's error. At a near tie, any change sends a token to another expert."""
    assert expected.shape == found.shape
    spread = expected - expected.mean(-1, keepdim=True)
    return float(((found - expected).norm(dim=-1) / spread.norm(dim=-1)).median())


class Original:
    """A float checkpoint, and what transformers makes of it."""

    def __init__(self, folder):
        self.folder = folder
        model = load(folder)
        self.model_type = model.config.model_type
        reached = set()
        for path, module in model.named_modules():
            if re.search(r"\.\d+(\.|$)", path):
                module.register_forward_pre_hook(lambda module, _: reached.add(module))
        self.logits = logits_of(model)
        assert self.logits.isfinite().all(), "transformers' own logits are not finite."
        matrices = {
            weight
            for module in reached
            for weight in module.parameters(recurse=False)
            if weight.dim() > 1 and not isinstance(module, torch.nn.Embedding)
        }
        self.block_weights = sum(weight.numel() for weight in matrices)
        """How many weights the matrices have that a text reaches in the blocks."""

    def quantized_share(self, folder):
        tensors = tensors_of(folder)
        shapes = [tensor.tolist() for name, tensor in tensors.items() if name.endswith(".weight_shape")]
        return sum(map(math.prod, shapes)) / self.block_weights


class Result(NamedTuple):
    quantized_share: float
    at_4_bits: float
    at_8_bits: float
    loads_experts: bool
    """Whether transformers loads the experts quantized. If not, the share is that of the servers' folder."""


def check(original, work, *, verify=False):
    """Round a model and run GPTQ on it, and check each folder. `verify` has rounding measure its KL."""

    def quantize(name, spec, verify=False, **options):
        return api.quantize(original.folder, spec, work / name, verify=verify, **options).path

    def judge(folder, loadable, bound):
        found = logits_of(load(loadable))
        _check_close(f"qtool's reading of {folder.name}", found, qtool_logits(folder), _SAME)
        return _check_close(f"{folder.name} against the original", original.logits, found, bound)

    folder = quantize("rounded", ROUNDING, verify, consumer="transformers")
    at_4_bits = judge(folder, folder, _AT_4_BITS)
    bound = at_4_bits / _LEAST_GAIN_AT_8_BITS
    folder = quantize(
        "gptq", _SHORT_GPTQ if original.model_type in _SPARSE_ATTENTION else GPTQ, consumer="transformers"
    )
    at_8_bits = judge(folder, folder, bound)

    loads_experts = "stay fused" not in (folder / MANIFEST).read_text()
    if not loads_experts:  # The servers' folder is judged by its export as floats, which fuses the experts.
        folder = quantize("for-servers", GPTQ)
        floats = api.export(folder, output=work / "floats", format="hf", verify=False).path
        at_8_bits = judge(folder, floats, max(bound, _AT_8_BITS))
    return Result(original.quantized_share(folder), at_4_bits, at_8_bits, loads_experts=loads_experts)


def _check_close(what, expected, found, bound):
    measured = error(expected, found)
    assert measured <= bound, f"{what} is off by {measured:.4f}."
    return measured
