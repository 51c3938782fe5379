"""Each mixer gives what transformers' module gives for the same input, with several sequences in a step."""

import pytest
import torch
from torch.testing import assert_close

from qtool.kernels import Backend
from qtool.models.branch import Branch
from qtool.models.cache import Cache
from qtool.models.layers import PackedBranch
from qtool.models.mixers import Attention, Experts, GatedDeltaNet, ShortConvolution
from qtool.models.native import NativeModel
from qtool.models.rope import RopeTables
from qtool.models.structure import all_branches
from tests.helpers import families, tiny

CPU = torch.device("cpu")
LENGTH = 150
IDS = torch.randint(3, tiny.TOKENS, (2, LENGTH), generator=torch.Generator().manual_seed(0))
# Each step has some tokens of the sequence in each slot. The longest spans three of the delta rule's chunks.
STEPS = [
    {1: range(131), 0: range(2)},
    {0: range(2, 70)},
    {0: range(70, 71), 1: range(131, 149)},
    {1: range(149, 150), 0: range(71, 72)},
]
USUAL = ("gpt_oss", "glm4_moe", "qwen3_5_moe_text", "lfm2_biased", "gemma4_text", "olmo3")
MODULE_NAMES = {
    Attention: ("self_attn",),
    Experts: ("mlp", "block_sparse_moe"),
    GatedDeltaNet: ("linear_attn",),
    ShortConvolution: ("conv",),
}


@torch.no_grad()
def calls_in_transformers(folder, mixers):
    """Return the input and the output of each mixer's module, both [sequences, tokens, hidden]."""
    judge = families.load(folder)
    calls = {}
    for mixer in mixers:
        layer = judge.model.layers[mixer.block]
        [module] = [getattr(layer, name) for name in MODULE_NAMES[type(mixer)] if hasattr(layer, name)]

        def record(module, arguments, keywords, output, mixer=mixer):
            x = arguments[0] if arguments else keywords["hidden_states"]
            calls[mixer] = x, output[0] if isinstance(output, tuple) else output

        module.register_forward_hook(record, with_kwargs=True)
    judge(input_ids=IDS, use_cache=False)
    return calls


def rows_of(tensor, spans):
    return torch.cat([tensor[slot, positions] for slot, positions in spans.items()])


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in USUAL else pytest.mark.thorough)
        for name in families.TEXT_MODELS
    ],
)
def test_a_mixer_matches_its_module(tmp_path, family):
    model = NativeModel(families.write(tmp_path / "model", family))
    mixers = [branch.mixer for branch in all_branches(model.config) if type(branch.mixer) in MODULE_NAMES]
    calls = calls_in_transformers(tmp_path / "model", mixers)

    backend = Backend(CPU, torch.float32, own_kernels=False)
    ropes = RopeTables(model.config, LENGTH, CPU)
    branches = [PackedBranch(Branch(None, mixer), model.checkpoint, backend, ropes) for mixer in mixers]
    states = {branch.mixer.name: branch.new_state(LENGTH, slots=2) for branch in branches}
    cache = Cache(list(states.values()), slots=2, capacity=LENGTH, device=CPU)
    for spans in STEPS:
        step = cache.step({slot: IDS[slot, positions].tolist() for slot, positions in spans.items()})
        cache.begin(step)
        for branch in branches:
            mixer = branch.mixer
            x, expected = (rows_of(tensor, spans) for tensor in calls[mixer])
            state = states[getattr(mixer, "borrows_from", "") or mixer.name]
            tolerance = 1e-4 * float(expected.abs().max())
            assert_close(branch(x, step, state) - x, expected, atol=tolerance, rtol=0)
        cache.commit(step)
