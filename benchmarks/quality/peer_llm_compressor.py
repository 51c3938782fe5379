"""llm-compressor, by its own recipes but for the size of integers' groups."""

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
    if scheme.weights.type == "int":
        scheme.weights.group_size = peer.GROUP_SIZE
    return {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}


def recipe_of(method: str, preset: str) -> list:
    """A method is the modifiers' names, joined by hyphens. AWQ alone is followed by plain rounding."""
    steps = method.split("-")
    recipe = []
    if "awq" in steps:
        # Pinning only speeds up copies to a GPU, and raises where there is none.
        IntermediatesCache.pin_memory = lambda *_: None
        recipe.append(AWQModifier(duo_scaling="both"))
    rounding = GPTQModifier if "gptq" in steps else QuantizationModifier
    return [*recipe, rounding(**targets(preset))]


def main() -> None:
    parser = peer.parser()
    parser.add_argument("--method", choices=["rtn", "gptq", "awq", "awq-gptq"], required=True)
    parser.add_argument("--preset", required=True, help="such as W4A16 or NVFP4")
    arguments = parser.parse_args()
    model, tokenizer, tokens = peer.load(arguments)
    recipe = recipe_of(arguments.method, arguments.preset)
    settings = f"{arguments.method.upper()}, {arguments.preset}"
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
