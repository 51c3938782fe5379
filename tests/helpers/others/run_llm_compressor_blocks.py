"""run_llm_compressor_blocks.py IDS MODEL OUT SCHEME...: write OUT/SCHEME, and its logits as OUT/SCHEME.pt.

The logits are those of llm-compressor's simulation in float32, since FP4 is loaded only as bfloat16.
"""

import json
import sys

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM

ids, source, out = json.loads(sys.argv[1]), *sys.argv[2:4]
for scheme in sys.argv[4:]:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    data = Dataset.from_dict({"input_ids": [ids], "attention_mask": [[1] * len(ids)]})
    oneshot(model=model, recipe=recipe, dataset=data, num_calibration_samples=1)
    torch.save(model(torch.tensor([ids])).logits[0].detach(), f"{out}/{scheme}.pt")
    model.save_pretrained(f"{out}/{scheme}", save_compressed=True)
