"""run_modelopt.py IDS MODEL OUT CONFIG...: write OUT/CONFIG, and its simulated logits as OUT/CONFIG.pt."""

import copy
import json
import sys

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers
from transformers import AutoModelForCausalLM

ids, source, out = torch.tensor([json.loads(sys.argv[1])]), *sys.argv[2:4]
for name in sys.argv[4:]:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config = copy.deepcopy(getattr(mtq, name)) | {"algorithm": "max"}  # no pre_quant_scale
    mtq.quantize(model, config, lambda each: each(ids))
    requantize_resmooth_fused_llm_layers(model)  # as its export does
    torch.save(model(ids).logits[0].detach(), f"{out}/{name}.pt")
    export_hf_checkpoint(model, export_dir=f"{out}/{name}")
