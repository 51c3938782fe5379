"""Resolving specs against a model's shapes."""

import json

import pytest

from qtool.errors import InputError
from qtool.models.linears import LinearInfo, Role
from qtool.quantize.plan import EMBEDDING, HEAD, Recipe, make_plan
from qtool.spec import Scheme, load_spec, presets

Q = "model.layers.0.self_attn.q_proj"
DOWN = "model.layers.0.mlp.down_proj"
INT4 = Recipe(Scheme(bits=4, groupsize=128))
INT8 = Recipe(Scheme(bits=8, groupsize=None))


def linears(hidden=128, inner=256):
    block = [
        ("self_attn.q_proj", (hidden, hidden), Role.QUERY),
        ("mlp.up_proj", (inner, hidden), Role.UP),
        ("mlp.down_proj", (hidden, inner), Role.DOWN),
    ]
    infos = [LinearInfo(EMBEDDING, (1001, hidden), Role.EMBEDDING)]
    for index in range(12):
        infos += [
            LinearInfo(f"model.layers.{index}.{name}", shape, role, index) for name, shape, role in block
        ]
    infos.append(LinearInfo(HEAD, (1001, hidden), Role.HEAD))
    return {info.name: info for info in infos}


def plan(text, **sizes):
    """The plan for a spec, having checked that its resolved spec gives the same plan again."""
    result = make_plan(load_spec(text), linears(**sizes))
    assert make_plan(load_spec(json.dumps(result.spec)), linears(**sizes)) == result
    return result


def refusal(text, **sizes):
    with pytest.raises(InputError) as caught:
        plan(text, **sizes)
    return str(caught.value)


def test_a_linear_key_covers_the_blocks_alone():
    result = plan("{linear:int4:{}}")
    assert list(result.recipes) == list(linears())[1:-1]
    assert set(result.recipes.values()) == {INT4}
    assert (result.calibrated, result.calibration_limit, result.calibration_seq_length) == (False, None, None)
    assert result.spec == {"linear:int4": {"groupsize": 128, "symmetric": True}}


def test_gptq_options_reach_the_recipe():
    result = plan(
        "{linear:int8-gptq:{groupsize:16,symmetric:false,percdamp:0,blocksize:64,actorder:false,"
        "calibration_limit:5,calibration_seq_length:100},precision:{dtype:bf16}}"
    )
    scheme = Scheme(bits=8, groupsize=16, symmetric=False)
    assert result.recipes[Q] == Recipe(scheme, "gptq", 0.0, 64, False, signed_scales=True)
    assert (result.calibrated, result.calibration_limit, result.calibration_seq_length) == (True, 5, 100)
    assert result.spec["precision"] == {"dtype": "bfloat16"}
    assert plan("{linear:gptq:{}}").recipes[Q] == Recipe(
        INT4.scheme, "gptq", 0.01, 128, True, signed_scales=True
    )


@pytest.mark.parametrize(("hidden", "inner", "size"), [(4096, 14336, 128), (576, 1536, 64), (128, 352, 32)])
def test_the_default_group_is_the_largest_that_divides_every_width(hidden, inner, size):
    recipes = plan("{linear:int4:{}}", hidden=hidden, inner=inner).recipes
    assert {recipe.scheme.groupsize for recipe in recipes.values()} == {size}
    assert plan("{linear:int8:{}}", hidden=hidden, inner=inner).recipes[Q] == INT8


def test_a_group_that_does_not_divide_is_refused_with_those_that_do():
    message = refusal("{linear:int4:{groupsize:64}}", hidden=192, inner=96)
    assert f"64 in 'linear:int4' does not divide the width of {DOWN} (96)" in message
    assert "q_proj" not in message
    assert message.endswith("and 9 more. Sizes that work: 8, 12, 16, 24, 32, 48, 96, 0 (per channel).")
    assert plan("{linear:int4:{groupsize:12}}", hidden=192, inner=96).recipes[DOWN].scheme.groupsize == 12
    assert f"{EMBEDDING} (96), {HEAD} (96)." in refusal("{embedding:{groupsize:64}}", hidden=96)


def test_no_default_group_fits():
    message = refusal("{linear:int4:{}}", hidden=48)
    assert "No default 'groupsize' fits 'linear:int4'" in message
    assert "Sizes that work: 8, 16, 0 (per channel)." in message
    assert plan("{linear:int4:{groupsize:-1}}", hidden=7).recipes[Q].scheme == Scheme(bits=4, groupsize=None)


def test_overridden_modules_do_not_constrain_the_group():
    recipes = plan("{linear:int4:{},overrides:[{match:*.down_proj,use:{linear:int4:{}}}]}", inner=96).recipes
    assert (recipes[Q].scheme.groupsize, recipes[DOWN].scheme.groupsize) == (128, 32)


def test_an_override_of_layer_1_leaves_10_and_11():
    recipes = plan("{linear:int4:{},overrides:[{match:model.layers.1.*,use:{linear:int8:{}}}]}").recipes
    assert [name.split(".")[2] for name in recipes if recipes[name] == INT8] == ["1"] * 3
    assert recipes["model.layers.10.mlp.up_proj"] == recipes["model.layers.11.mlp.up_proj"] == INT4


def test_the_last_override_wins():
    layer, down = "{match:model.layers.0.*,use:{linear:int8:{}}}", "{match:*.down_proj,use:null}"
    recipes = plan(f"{{linear:int4:{{}},overrides:[{layer},{down}]}}").recipes
    assert (recipes[Q], recipes.get(DOWN)) == (INT8, None)
    recipes = plan(f"{{overrides:[{down},{layer}],linear:int4:{{}}}}").recipes
    assert (recipes[DOWN], recipes.get("model.layers.1.mlp.down_proj")) == (INT8, None)


@pytest.mark.parametrize(
    ("glob", "meant"),
    [
        ("lm_haed", "lm_head"),
        ("lm_head.weight", "lm_head"),
        ("q_proj", "*.q_proj"),
        ("model.layers.3", "model.layers.3.*"),
        ("model.layers.*.mpl.*", "model.layers.*.mlp.*"),
    ],
)
def test_a_glob_must_match(glob, meant):
    message = refusal(f"{{linear:int4:{{}},overrides:[{{match:{glob},use:null}}]}}")
    assert f"'{glob}' of overrides[0] matches no module. Did you mean '{meant}'?" in message


@pytest.mark.parametrize(
    ("text", "embedding", "block", "head"),
    [
        ("{embedding:{}}", INT8, None, INT8),
        ("{embedding:{bitwidth:4}}", INT4, None, INT4),
        ("{embedding:{bitwidth:4},head:{bitwidth:8}}", INT4, None, INT8),
        ("{embedding:{},head:null}", INT8, None, None),
        ("{head:{bitwidth:4}}", None, None, INT4),
        ("{linear:int4:{node_type:*}}", None, INT4, INT4),
        ("{linear:int4:{node_type:*},embedding:{}}", INT8, INT4, INT4),
        ("{linear:int4:{node_type:output}}", None, None, INT4),
        ("{linear:int4:{node_type:!output}}", None, INT4, None),
        ("{linear:int4:{node_type:!output},embedding:{}}", INT8, INT4, INT8),
        ("{linear:int4:{},linear:int8:{node_type:output}}", None, INT4, INT8),
        ("{embedding:{},overrides:[{match:lm_head,use:null}]}", INT8, None, None),
        ("{overrides:[{match:*,use:{linear:int8:{}}}]}", INT8, INT8, INT8),
    ],
)
def test_embedding_and_head(text, embedding, block, head):
    recipes = plan(text).recipes
    assert (recipes.get(EMBEDDING), recipes.get(Q), recipes.get(HEAD)) == (embedding, block, head)


def test_the_head_can_be_calibrated_but_not_the_embedding():
    assert plan("{linear:gptq:{node_type:*}}").recipes[HEAD].calibrated
    result = plan("{linear:int4:{},overrides:[{match:lm_head,use:{linear:gptq:{calibration_limit:3}}}]}")
    assert [name for name, recipe in result.recipes.items() if recipe.calibrated] == [HEAD]
    assert (result.calibrated, result.calibration_limit) == (True, 3)
    assert f"overrides[0] asks to calibrate {EMBEDDING}" in refusal(
        "{overrides:[{match:*,use:{linear:gptq:{}}}]}"
    )


def test_a_key_that_is_wholly_overridden_needs_no_calibration():
    assert not plan("{linear:gptq:{},overrides:[{match:model.layers.*,use:{linear:int8:{}}}]}").calibrated


@pytest.mark.parametrize(
    "text",
    ["{}", "{precision:{dtype:bf16}}", "{head:null}", "{linear:int4:{},overrides:[{match:*,use:null}]}"],
)
def test_a_plan_must_quantize_something(text):
    assert "quantizes nothing" in refusal(text)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("{linear:gptq:{groupsize:32},embedding:{}}", "int4-gptq-g32"),
        ("{linear:int4:{symmetric:false}}", "int4-g128-asym"),
        ("{linear:int8:{}}", "int8-channel"),
        ("{linear:int4:{},overrides:[{match:model.layers.0.*,use:{linear:int8:{}}}]}", "int4-g128-mixed"),
        ("{embedding:{bitwidth:4}}", "embedding-int4-g128"),
        ("{head:{}}", "head-int8-channel"),
    ],
)
def test_labels(text, label):
    assert plan(text).label == label


@pytest.mark.parametrize("name", presets())
def test_presets_fit_a_real_model(name):
    assert len(plan(name, hidden=576, inner=1536).recipes) >= 36


@pytest.mark.parametrize(
    ("text", "label", "calibrated"),
    [
        ("{linear:int2:{}}", "int2-g128", False),
        ("{linear:int3-gptq:{bitwidth:3}}", "int3-gptq-g128", True),
        ("{linear:int4-awq:{}}", "int4-awq-g128-asym", True),
        ("{linear:int8-awq:{symmetric:true}}", "int8-awq-channel", True),
        ("{linear:hqq:{}}", "int4-hqq-g128-asym", False),
        ("{linear:a8w4dq:{}}", "int4-g128-act-int8-asym", False),
        ("{linear:a8w4dq:{method:gptq,percdamp:0.2}}", "int4-gptq-g128-act-int8-asym", True),
        ("{linear:a8w4dq:{method:awq,calibration_limit:2}}", "int4-awq-g128-act-int8-asym", True),
        ("fp8", "fp8-channel-act-fp8", False),
        ("{linear:fp8:{activations:static,groupsize:null}}", "fp8-channel-act-fp8-static", True),
        ("{linear:int8-sq:{node_type:*}}", "int8-smoothquant-channel-act-int8", True),
        ("{linear:w4a8-awq:{}}", "int4-awq-g128-act-fp8", True),
        ("{linear:w4a8-awq:{activations:static}}", "int4-awq-g128-act-fp8-static", True),
        ("{linear:int8:{},kv_cache:{dtype:fp8}}", "int8-channel-kv-fp8", True),
        ("{linear:int8:{},kv_cache:null}", "int8-channel", False),
    ],
)
def test_every_kind_of_key(text, label, calibrated):
    assert (plan(text).label, plan(text).calibrated) == (label, calibrated)


def test_other_options_reach_the_recipe():
    assert plan("{linear:int8-sq:{alpha:0.8}}").recipes[Q].alpha == 0.8
    assert plan("{linear:a8w4dq:{method:gptq,blocksize:7}}").recipes[Q].blocksize == 7


def test_the_cache_can_stand_alone():
    result = plan("{kv_cache:{dtype:fp8,calibration_limit:3,calibration_tasks:[wikitext]}}")
    assert (result.recipes, result.fp8_cache, result.calibrated, result.label) == ({}, True, True, "kv-fp8")
    assert (result.calibration_limit, result.calibration_tasks) == (3, ("wikitext",))


def test_the_embedding_has_no_activations():
    assert "round the activations of" in refusal("{overrides:[{match:*,use:{linear:fp8:{}}}]}")
    assert plan("{overrides:[{match:*,use:{linear:hqq:{}}}]}").recipes[EMBEDDING].method == "hqq"


def test_an_automatic_plan_needs_no_weights():
    result = plan("{linear:auto:{bits:4.25,method:rtn,calibration_limit:3},head:{}}", hidden=7)
    assert (result.automatic, result.calibrated, result.calibration_limit) == (True, True, 3)
    assert (list(result.recipes), result.recipes[HEAD]) == (list(linears())[1:], INT8)
    assert "no layer to choose for" in refusal("{linear:auto:{bits:4},overrides:[{match:model.*,use:null}]}")
