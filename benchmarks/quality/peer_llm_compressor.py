"""llm-compressor's GPTQ or AWQ, by its own recipes but for the group size."""

import peer
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.pipelines.cache import IntermediatesCache


def targets(preset: str) -> dict:
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = peer.GROUP_SIZE
    return {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}


def main() -> None:
    parser = peer.parser()
    parser.add_argument("--method", choices=["gptq", "awq"], required=True)
    arguments = parser.parse_args()
    model, tokenizer, tokens = peer.load(arguments)
    if arguments.method == "gptq":
        recipe = [GPTQModifier(**targets("W4A16"))]
        settings = "GPTQ, W4A16, static activation order, damping 0.01"
    else:
        # Pinning only speeds up copies to a GPU, and raises where there is none.
        IntermediatesCache.pin_memory = lambda *_: None
        recipe = [AWQModifier(duo_scaling="both"), QuantizationModifier(**targets("W4A16_ASYM"))]
        settings = "AWQ, W4A16_ASYM, duo_scaling both"
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=recipe,
        dataset=Dataset.from_dict({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}),
        num_calibration_samples=len(tokens),
        max_seq_length=tokens.shape[1],
        shuffle_calibration_samples=False,
    )
    model.save_pretrained(arguments.output, save_compressed=True)
    peer.report("llmcompressor", settings, model.dtype, tokens, arguments.output)


if __name__ == "__main__":
    main()
