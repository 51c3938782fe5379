"""A real vision-language model, quantized, still sees in transformers."""

import os
from pathlib import Path

import pytest
import torch

from qtool import hub

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SPEC = {"linear:int4-gptq": {"groupsize": 32, "calibration_limit": 32}}


def red_circle():
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((106, 106, 406, 406), fill="red")
    return picture


def describe(folder, picture):
    """Return what the model says of a picture, with the folder's own processor."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder, backend="pil", do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": "Describe this image in one sentence."}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[picture], return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


@pytest.fixture(scope="module")
def source():
    """A module's fixture is made before the test goes offline."""
    return hub.resolve(MODEL).path


def test_smolvlm_describes_a_picture_as_the_original_does(qtool, source):
    if not os.environ.get("QTOOL_TEST_DATA"):
        pytest.skip("QTOOL_TEST_DATA is not set")
    assert qtool("quantize", source, "--quant", SPEC, "-o", "out").code == 0
    # A few tokens can decide the KL of qtool's own short check, so this takes a longer text.
    text = Path(os.environ["QTOOL_TEST_DATA"]) / "wiki.test.raw"
    assert (
        qtool("eval", "out", "--reference", source, "--text", text, "--limit", 8, "--json").json["kl"] < 0.1
    )
    for folder in (source, Path("out")):
        description = describe(folder, red_circle()).lower()
        assert "red" in description and "circle" in description, description
