"""Models with experts in the tools that need an environment of their own, which a variable names."""

import pytest
import torch

from qtool.api import quantize
from tests.helpers import architectures, tiny
from tests.helpers.distances import distance
from tests.helpers.other_tools import IDS, python_of, run
from tests.helpers.stored_logits import stored_logits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

INT4 = {"linear:int4": {}}
GPTQ = {"linear:int4-gptq": {"calibration_limit": 8, "calibration_seq_length": 128}}
FINER_EXPERTS = INT4 | {"overrides": [{"match": "*.experts.*", "use": {"linear:int4": {"groupsize": 64}}}]}
ONE_FLOAT_BLOCK = INT4 | {"overrides": [{"match": "model.layers.0.*", "use": None}]}
SERVED = {
    "qwen3_moe": ("qwen3_moe", GPTQ),
    "granitemoe": ("granitemoe", GPTQ),
    "a scheme for the experts": ("mixtral", FINER_EXPERTS),
    "one block float": ("granitemoe", ONE_FLOAT_BLOCK),
    "experts that stay fused": ("gpt_oss", INT4),
}
KERNEL_SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
OWN_SIZES = {
    "qwen3_moe": {"moe_intermediate_size": 128},
    "qwen3_5_moe_text": {
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}


def write(folder, family, dtype):
    """Of sizes that servers' kernels take."""
    return architectures.write(folder / family, family, dtype, **KERNEL_SIZES | OWN_SIZES.get(family, {}))


def logits(folder):
    return stored_logits(folder, torch.tensor([IDS]))[0]


def test_what_llm_compressor_wrote(tmp_path):
    python_of("llm_compressor")
    families = ("granitemoe", "qwen3_moe", "mixtral", "qwen3_5_moe_text", "gpt_oss")
    sources = [write(tmp_path, family, torch.float32) for family in families]
    run("llm_compressor", *sources, script="run_llm_compressor_experts.py")
    for source in sources:
        written = architectures.add_tokenizer(tmp_path / f"{source.name}-w4")
        expected = torch.load(tmp_path / f"{source.name}-w4.pt")
        assert distance(logits(written), expected) < 1e-4 < distance(logits(source), expected), source.name
        assert distance(tiny.logits(written, IDS), expected) < 1e-4, source.name


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A folder for each case, with the source, our output and what vLLM computes from that."""
    python_of("vllm")
    folders = {case: tmp_path_factory.mktemp("served") for case in SERVED}
    arguments = []
    for case, (family, spec) in SERVED.items():
        source = write(folders[case], family, torch.bfloat16)
        quantize(source, spec, folders[case] / "out", consumer="vllm", verify=False)
        arguments += [folders[case] / "out", folders[case] / "theirs.pt"]
    run("vllm", *arguments)
    return folders


@pytest.mark.parametrize("case", SERVED)
def test_vllm_gives_our_logits(served, case):
    """vLLM computes in bfloat16, so it is only much closer to our output than the source is."""
    family, _ = SERVED[case]
    ours = logits(served[case] / "out")
    from_vllm = tiny.kl(ours, torch.load(served[case] / "theirs.pt"))
    assert from_vllm < tiny.kl(ours, logits(served[case] / family)) / 5
