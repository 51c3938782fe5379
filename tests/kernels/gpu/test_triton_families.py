"""Whole families on the GPU's kernels, from Python and as an artifact's plan, against transformers."""

import pytest
import torch

from qtool.export.aoti import launch_plan
from qtool.models import ring
from qtool.runtime.runners.base import EagerRunner
from tests.helpers import fake_driver, families, gpu, tiny

pytestmark = [
    pytest.mark.gpu_offline,
    pytest.mark.slow,
    pytest.mark.skipif(gpu.DEVICE.type != "cpu", reason="plays the driver"),
]
STEP = 5
IDS = tiny.IDS[:11]
OTHER_IDS = tiny.IDS[30:32]
CAPACITY = 16
WINDOW = {"sliding_window": 3}
CHANGES = {
    "granitemoe": {"num_hidden_layers": 1},
    "qwen3_moe_mixed": WINDOW,
    "mixtral": {"num_hidden_layers": 1} | WINDOW,
    "gpt_oss": WINDOW,
    "glm4_moe": {"num_hidden_layers": 2},
    "qwen3_5_text": gpu.SMALL_DELTA_NET,
    "qwen3_5_moe_text": gpu.SMALL_DELTA_NET,
    "lfm2_biased": {},
    "gemma4_text": WINDOW
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text_k_eq_v": WINDOW,
    "ministral3": {"num_hidden_layers": 1},
    "olmo3": WINDOW,
    "glm4": {"num_hidden_layers": 1},
}
CHANGES["ministral3"]["rope_parameters"] = families.config_of("ministral3")["rope_parameters"] | {
    "original_max_position_embeddings": 4,  # Its queries grow only after this many positions.
    "factor": 64.0,
}


@pytest.fixture
def fake(monkeypatch):
    """A ring has 8 rows here, so that 11 tokens wrap it."""
    gpu.skip_self_tests(monkeypatch)
    gpu.use_large_tiles(monkeypatch)
    monkeypatch.setattr(launch_plan, "STEP_TOKENS", (1, STEP))
    monkeypatch.setattr(ring, "RING_SLACK", STEP)
    monkeypatch.setattr(ring, "_ROW_MULTIPLE", 1)
    return fake_driver.install(monkeypatch)


def write(folder, name, dtype=torch.float32, **changes):
    return families.write(folder, name, dtype, **gpu.SMALL_ATTENTION | CHANGES[name] | changes)


def player_of(decoder, fake):
    assert not decoder.backend.fallbacks
    return fake_driver.PlanPlayer(launch_plan.make_launch_plan(decoder, fake.compile), vocab_size=512)


@pytest.mark.thorough
@pytest.mark.parametrize("name", CHANGES)
def test_a_family_gives_the_logits_of_transformers(fake, tmp_path, name):
    folder = write(tmp_path / name, name)
    expected = families.logits(folder, IDS)
    decoder = gpu.decoder(folder, CAPACITY, self_contained=True)

    runner = EagerRunner(decoder)
    assert gpu.distance(runner.advance_to_cpu(IDS[:2], 0), expected[1]) < 1e-4
    assert gpu.distance(runner.advance_to_cpu(IDS[2:3], 2), expected[2]) < 1e-4

    player = player_of(decoder, fake)
    assert gpu.distance(player.run(IDS[:9], 0), expected[8]) < 1e-4  # The second step is padded.
    assert gpu.distance(player.run(IDS[9:10], 9), expected[9]) < 1e-4
    assert gpu.distance(player.run(IDS[9:10], 9), expected[9]) < 1e-4
    assert gpu.distance(player.run(IDS[:1], 0), expected[0]) < 1e-4


@pytest.mark.parametrize(
    "name, changes",
    [
        ("lfm2_biased", {"num_hidden_layers": 1, "layer_types": ["conv"]}),
        pytest.param("qwen3_5_text", {}, marks=pytest.mark.thorough),
        pytest.param("mixtral", {}, marks=pytest.mark.thorough),
    ],
)
def test_an_artifact_goes_back_to_any_position(fake, tmp_path, name, changes):
    folder = write(tmp_path / name, name, **changes)
    model = families.load(folder)
    player = player_of(gpu.decoder(folder, CAPACITY, self_contained=True), fake)
    sequence = []

    def check(ids, start):
        """Return how many steps the call took."""
        sequence[start:] = ids
        before = fake.variable("graph_launches").value
        expected = model(input_ids=torch.tensor([sequence]), use_cache=False).logits[0, -1].detach()
        assert gpu.distance(player.run(ids, start), expected) < 1e-4
        return fake.variable("graph_launches").value - before

    check(IDS[:2], 0)
    check(IDS[2:], 2)
    assert check(OTHER_IDS[:1], 2) == 1  # A snapshot was taken here.
    check(IDS[3:], 3)
    # A ring's snapshot holds earlier positions too, and a recurrent state's first token joins the step.
    assert check(OTHER_IDS[1:], 1) == 1
    check(OTHER_IDS, 0)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name, spec",
    [("gpt_oss", {"linear:int4": {"groupsize": 32}}), ("qwen3_5_moe_text", {"linear:int8": {}})],
)
def test_a_quantized_model_in_16_bits_gives_the_logits_of_plain_torch(fake, qtool, tmp_path, name, spec):
    source = write(tmp_path / name, name, torch.float16)
    assert qtool("quantize", source, "--quant", spec, "-o", tmp_path / "quantized").code == 0
    expected = tiny.logits(tmp_path / "quantized", IDS[:5])
    player = player_of(gpu.decoder(tmp_path / "quantized", CAPACITY, "cuda", self_contained=True), fake)
    assert gpu.distance(torch.cat([player.run(IDS[:4], 0), player.run(IDS[4:5], 4)]), expected[3:]) < 0.02


@pytest.mark.thorough
@pytest.mark.parametrize("activations", ["float", "rounded"])
def test_an_artifact_whose_every_matrix_has_another_grid(fake, qtool, tmp_path, activations):
    folder, expected = gpu.write_with_mixed_grids(qtool, tmp_path, activations=activations)
    player = player_of(gpu.decoder(folder, CAPACITY, self_contained=True), fake)
    assert gpu.distance(player.run(IDS[:3], 0), expected[2]) < 1e-4
    assert gpu.distance(player.run(IDS[3:4], 3), expected[3]) < 1e-4
