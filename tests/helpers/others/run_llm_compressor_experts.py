"""run_llm_compressor_experts.py IDS MODEL...: write MODEL-w4 beside each, and its logits as MODEL-w4.pt."""

import json
import sys

import torch
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

ids = torch.tensor([json.loads(sys.argv[1])])
for source in sys.argv[2:]:
    with load_quantizable_moe():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    ignored = ["lm_head", "re:.*gate$", "re:.*in_proj_[ab]$"]
    recipe = QuantizationModifier(targets="Linear", scheme="W4A16_ASYM", ignore=ignored)
    oneshot(model=model, recipe=recipe, processor=PreTrainedTokenizerFast.from_pretrained(source))
    # transformers cannot load every such folder, so the logits are those of the model before it is saved.
    torch.save(model(ids).logits[0].detach(), f"{source}-w4.pt")
    model.save_pretrained(f"{source}-w4", save_compressed=True)
