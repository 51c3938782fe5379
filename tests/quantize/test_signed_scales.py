"""GPTQ's scales are signed wherever the output can hold them."""

import pytest

from qtool.models.native import NativeModel
from tests.helpers import families

pytestmark = pytest.mark.slow

GPTQ = {"linear:int4-gptq": {"groupsize": 32, "calibration_limit": 4, "calibration_seq_length": 48}}


@pytest.mark.parametrize(
    ("family", "output"), [("llama", "folder"), ("qwen3_moe", "folder"), ("qwen3_moe", "model.gguf")]
)
def test_folders_and_ggufs_get_signed_scales(qtool, model, tmp_path, family, output):
    source = model if family == "llama" else families.write(tmp_path / "source", family)
    verb = "quantize" if output == "folder" else "export"
    assert qtool(verb, source, "--quant", GPTQ, "--no-verify", "-o", tmp_path / output).code == 0
    written = NativeModel(tmp_path / output)
    assert {bool(written.matrix(module).scales.min() < 0) for module in written.schemes} == {True}
