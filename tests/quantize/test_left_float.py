"""What a plan leaves float by itself in a model that transformers' modules run, and how it says so."""

import json

import pytest
import torch

from qtool.api import quantize
from qtool.errors import InputError
from tests.helpers import architectures
from tests.helpers.stored_logits import stored_logits

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

INT4 = {"linear:int4": {}}
ROUTERS = {"count": 2, "modules": ["model.layers.*.mlp.gate"]}


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return architectures.write(tmp_path_factory.mktemp("experts"), "qwen3_moe")


@pytest.fixture(scope="module")
def odd_width(tmp_path_factory):
    return architectures.write(tmp_path_factory.mktemp("odd"), "olmo2", intermediate_size=72)


def test_a_width_that_no_group_divides_stays_float_and_the_summary_says_so(qtool, odd_width, tmp_path):
    result = qtool("quantize", odd_width, "--quant", INT4, "-o", tmp_path / "out", "--no-verify")
    kind = "linear whose width, 72, is not a multiple of the group size"
    assert f"left float     2 x {kind} (model.layers.*.mlp.down_proj)" in result.err
    manifest = json.loads((tmp_path / "out" / "qtool.json").read_text())
    assert manifest["left_float"] == {kind: {"count": 2, "modules": ["model.layers.*.mlp.down_proj"]}}
    assert {layer["scheme"] for layer in manifest["layers"].values()} == {"int4-g64"}

    ids = torch.arange(3, 20)[None]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded(ids).logits, stored_logits(tmp_path / "out", ids), atol=1e-4, rtol=1e-4)


def test_a_group_size_that_suits_under_half_of_the_weights_is_refused(odd_width, tmp_path):
    with pytest.raises(InputError, match=r"'groupsize' 36 .* does not divide the width"):
        quantize(odd_width, {"linear:int4": {"groupsize": 36}}, tmp_path / "out", dry_run=True)


def test_a_shape_that_the_consumer_cannot_run_stays_float(tmp_path):
    # SGLang's kernel takes the 128 columns of the other linears, but not the 96 of down_proj.
    source = architectures.write(tmp_path / "m", "olmo2", hidden_size=128, head_dim=32, intermediate_size=96)
    planned = quantize(source, {"linear:int8": {}}, tmp_path / "out", consumer="sglang", dry_run=True)
    assert planned.left_float == {
        "linear of a shape that SGLang cannot run": {"count": 2, "modules": ["model.layers.*.mlp.down_proj"]}
    }
    assert len(planned.plan) == 12


def test_the_plan_counts_the_routers_and_has_one_entry_for_all_experts(qtool, experts):
    assert "Left float: 2 x router" in qtool("quantize", experts, "--quant", INT4, "--dry-run").err
    planned = qtool("quantize", experts, "--quant", INT4, "--dry-run", "--json").json
    assert planned["left_float"] == {"router": ROUTERS}
    assert len(planned["plan"]) == 2 * (4 + 3)
    assert planned["plan"]["model.layers.1.mlp.experts.*.up_proj"] == "int4-g64"


def test_an_override_may_leave_a_router_float_but_not_quantize_it(experts, tmp_path):
    def plan(use):
        spec = INT4 | {"overrides": [{"match": "*.mlp.gate", "use": use}]}
        return quantize(experts, spec, tmp_path / "out", dry_run=True)

    assert plan(None).left_float == {"router": ROUTERS}
    with pytest.raises(InputError, match=r"must stay float: model\.layers\.0\.mlp\.gate is a router"):
        plan({"linear:int8": {}})


@pytest.mark.parametrize("format", ["gptq", "awq", "modelopt"])
def test_formats_that_cannot_say_what_stays_float_are_refused(qtool, experts, format):
    result = qtool("export", experts, "--quant", INT4, "--format", format, "--dry-run")
    assert result.code == 2
    assert f"qwen3_moe model in the {format} format, since it has experts" in result.err
