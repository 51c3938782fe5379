"""linear:auto: the budget, the measurement, and the spec that it writes."""

import itertools
import json
import random
import re
from pathlib import Path

import pytest
import torch

from qtool.errors import InputError
from qtool.export.delivery import Delivery
from qtool.export.exporter import ExportSettings
from qtool.export.exporters import exporter_for
from qtool.models.native import NativeModel
from qtool.models.structure import linear_infos, matrix_shapes
from qtool.quantize.auto import allocation, knapsack, sensitivity
from qtool.quantize.auto.budget import make_budget
from qtool.quantize.auto.chosen_spec import chosen_spec
from qtool.quantize.methods import rtn
from qtool.quantize.plan import EMBEDDING, HEAD, make_plan
from qtool.spec import Scheme, load_spec, parse_spec
from qtool.spec.options import parse_size
from qtool.system.output import size_on_disk
from tests.helpers import tiny
from tests.helpers.sensitivity import predicted_kl

CPU = torch.device("cpu")
SEQUENCES = torch.randint(3, tiny.TOKENS, (8, 48), generator=torch.Generator().manual_seed(2)).tolist()
QKV = tuple(f"model.layers.0.self_attn.{name}_proj" for name in "qkv")
OUT = ("model.layers.0.self_attn.o_proj",)
GATE_UP = ("model.layers.1.mlp.gate_proj", "model.layers.1.mlp.up_proj")
DOWN = ("model.layers.1.mlp.down_proj",)
INT4 = Scheme(bits=4, groupsize=32)


def resolve(folder, text, sequences=SEQUENCES):
    """The chosen spec and its plan, having checked that both printed forms give that plan again."""
    model = NativeModel(folder)
    linears = linear_infos(model.config)
    asked = load_spec(text)
    chosen = allocation.choose_schemes(model, asked, sequences, device=CPU)
    plan = allocation.plan_with(chosen, plan=make_plan(asked, linears), spec=asked, outline=model.outline)
    spec = chosen_spec(asked, chosen, model.outline, {})
    for data in (plan.spec, spec.data(brief=True)):
        again = make_plan(load_spec(json.dumps(data)), linears)
        assert (again.recipes, again.spec, again.fp8_cache) == (plan.recipes, plan.spec, plan.fp8_cache)
    assert not plan.automatic
    return spec, plan


def rounded_kl(folder, copy, schemes):
    """The real divergence when these modules are rounded. `copy` is a second folder of the same model."""
    weights = NativeModel(folder).checkpoint
    changed = {f"{m}.weight": rtn.solve(weights[f"{m}.weight"], s).dequantize() for m, s in schemes.items()}
    tiny.edit(copy, lambda tensors: tensors.update({**weights, **changed}))
    runners = [tiny.runner(each) for each in (folder, copy)]
    return tiny.kl(*(torch.cat([x for ids in SEQUENCES for x in r.every_logit(ids)]) for r in runners))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_the_prediction_is_the_real_divergence(family, tmp_path):
    folder, copy = (tiny.write(tmp_path / name, family) for name in "ab")
    units = [QKV, OUT, GATE_UP, DOWN, (EMBEDDING,), (HEAD,)]
    for unit, predicted in predicted_kl(NativeModel(folder), units, INT4, SEQUENCES).items():
        assert predicted == pytest.approx(rounded_kl(folder, copy, dict.fromkeys(unit, INT4)), 0.3), unit


@pytest.mark.slow
def test_drawn_rows_stand_for_all(model, monkeypatch):
    drawn = predicted_kl(NativeModel(model), [GATE_UP], INT4, SEQUENCES)
    monkeypatch.setattr(sensitivity, "ROWS", 10_000)
    whole = predicted_kl(NativeModel(model), [GATE_UP], INT4, SEQUENCES)
    assert drawn != whole and drawn == pytest.approx(whole, 0.15)


@pytest.mark.slow
def test_gptq_is_credited_with_what_correlated_inputs_recover(model):
    def ratio():
        opened = NativeModel(model)
        rounded, solved = (
            predicted_kl(opened, [QKV], INT4, SEQUENCES, method)[QKV] for method in ("rtn", "gptq")
        )
        return solved / rounded

    assert 0.5 < ratio() < 1.1
    tiny.edit(
        model,
        lambda t: t["model.embed_tokens.weight"].copy_(t["model.embed_tokens.weight"][:, :8].repeat(1, 12)),
    )
    assert ratio() < 0.25


@pytest.mark.slow
def test_it_beats_the_uniform_scheme_of_its_size(tmp_path):
    folder, copy = (tiny.write(tmp_path / name) for name in "ab")
    _, plan = resolve(folder, "{linear:auto:{bits:5,method:rtn}}")  # int4 with a float32 scale for 32
    chosen = rounded_kl(folder, copy, {module: recipe.scheme for module, recipe in plan.recipes.items()})
    assert chosen < 0.85 * rounded_kl(folder, copy, dict.fromkeys(plan.recipes, INT4))


@pytest.mark.slow
@pytest.mark.parametrize("bits", [2.6, 3.5, 4.25, 6])
def test_bits_are_nearly_filled_and_fused_layers_agree(bits, tmp_path):
    folder = tiny.write(tmp_path / "deep", dtype=torch.bfloat16, num_hidden_layers=3)
    _, plan = resolve(folder, f"{{linear:auto:{{bits:{bits}}}}}")
    shapes = matrix_shapes(NativeModel(folder).config)
    used = weights = 0
    for module, recipe in plan.recipes.items():
        (rows, width), scheme = shapes[module], recipe.scheme
        groups = rows * width / scheme.group(width)
        used += rows * width * scheme.bits + groups * (16 + scheme.bits * (not scheme.symmetric))
        weights += rows * width
    assert 0.985 * bits < used / weights <= bits
    assert {recipe.method for recipe in plan.recipes.values()} == {"gptq"}
    assert [len({plan.recipes[module] for module in unit}) for unit in (QKV, GATE_UP)] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("tied", "bits"), [(False, 4), (True, 8)])
def test_a_size_holds_for_the_whole_folder(tied, bits, tmp_path, qtool):
    folder = tiny.write(tmp_path / "m", tie_word_embeddings=tied, vocab_size=1024)
    text = f"{{linear:auto:{{size:250KiB,method:rtn}},embedding:{{bitwidth:{bits}}}}}"
    spec, _ = resolve(folder, text)
    assert qtool("quantize", folder, "--quant", spec.data(), "-o", tmp_path / "out").code == 0
    budget = make_budget(NativeModel(folder), load_spec(text), tied=tied).limit
    assert budget == 250 * 1024
    assert 0.85 * budget < sum(file.stat().st_size for file in (tmp_path / "out").iterdir()) <= budget


@pytest.mark.parametrize("budget", ["bits:1.5", "bits:16", "size:1KiB", "size:5GiB"])
def test_a_refusal_names_limits_that_work(budget, model, monkeypatch):
    opened = NativeModel(model)
    monkeypatch.setattr(opened.checkpoint, "tensor", None)
    with pytest.raises(InputError, match=r"is too (small|large) for this model") as caught:
        make_budget(opened, load_spec(f"{{linear:auto:{{{budget}}}}}"), tied=False)
    limits = re.search(r"from (\S+) to (\S+)\.( |$)", str(caught.value)).groups()[:2]
    if budget.startswith("bits"):
        assert limits == ("2.32", "9")
    for limit in limits:
        make_budget(opened, load_spec(f"{{linear:auto:{{{budget[:4]}:{limit}}}}}"), tied=False)


def test_the_rest_of_the_spec_is_kept(model):
    _, plan = resolve(
        model,
        "{linear:auto:{bits:4.5,method:rtn,calibration_limit:3},kv_cache:{},precision:{dtype:fp32},"
        "linear:int4:{node_type:output},overrides:[{match:*.0.*.k_proj,use:null},"
        "{match:*.down_proj,use:{linear:hqq:{}}}]}",
    )
    assert (plan.fp8_cache, plan.calibration_limit, plan.spec["precision"]) == (True, 3, {"dtype": "float32"})
    assert (plan.recipes[HEAD].scheme, plan.recipes[DOWN[0]].method) == (INT4, "hqq")
    assert QKV[1] not in plan.recipes and plan.recipes[QKV[0]] == plan.recipes[QKV[2]]


@pytest.mark.slow
def test_gptq_options_reach_every_layer_and_the_choice_repeats(model):
    text = "{linear:auto:{bits:4,percdamp:0.3,calibration_seq_length:48}}"
    spec, plan = resolve(model, text)
    assert ({recipe.percdamp for recipe in plan.recipes.values()}, plan.calibration_seq_length) == ({0.3}, 48)
    assert resolve(model, text)[0] == spec


@pytest.mark.parametrize(("grids", "most_overrides"), [("int", 24), ("all", 54)])
def test_the_globs_give_each_of_many_layers_its_choice(grids, most_overrides, tmp_path):
    model = NativeModel(tiny.write(tmp_path / "m", num_hidden_layers=22))
    asked = parse_spec({"linear:auto": {"bits": 4, "grids": grids, "tables": grids == "all"}})
    rng = random.Random(0)
    schemes = [Scheme(bits=bits, groupsize=32) for bits in (3, 4, 8)]
    picked = {unit: rng.choice(schemes) for unit in make_budget(model, asked, tied=False).costs}
    spec = chosen_spec(asked, picked, model.outline, {})
    recipes = make_plan(spec, linear_infos(model.config)).recipes
    assert {m: r.scheme for m, r in recipes.items()} == {m: s for unit, s in picked.items() for m in unit}
    assert len(spec.overrides) <= most_overrides


@pytest.mark.parametrize("budget", [24, 33, 50, 70, 96])
def test_the_allocation_is_the_best(budget):
    schemes = [Scheme(bits=bits, groupsize=None) for bits in (2, 3, 4, 8)]
    units = {("a",): (1, 50), ("b",): (2, 1), ("c",): (3, 9), ("d",): (2, 400), ("e",): (4, 3)}
    costs = {unit: {s: size * s.bits for s in schemes} for unit, (size, _) in units.items()}
    losses = {unit: {s: harm * 4.0**-s.bits for s in schemes} for unit, (_, harm) in units.items()}

    def total(table, choice):
        return sum(table[unit][scheme] for unit, scheme in zip(units, choice, strict=True))

    chosen = knapsack.allocate(costs, losses, budget).values()
    fitting = [each for each in itertools.product(schemes, repeat=5) if total(costs, each) <= budget]
    assert total(costs, chosen) <= budget
    assert total(losses, chosen) == min(total(losses, each) for each in fitting)


@pytest.mark.slow
def test_zero_points_can_be_ruled_out(model):
    for option, expected in [("", {True, False}), (",symmetric:true", {True})]:
        _, plan = resolve(model, f"{{linear:auto:{{bits:6,method:rtn{option}}}}}")
        assert {recipe.scheme.symmetric for recipe in plan.recipes.values()} == expected


@pytest.mark.slow
@pytest.mark.parametrize("sequences", [[[5]], [[5] * 40], [tiny.IDS * 4] * 20])
def test_any_amount_of_text_gives_a_choice(sequences, model):
    _, plan = resolve(model, "{linear:auto:{bits:4}}", sequences)
    assert len(plan.recipes) == 14


@pytest.mark.slow
@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_the_recorded_spec_gives_the_same_weights(method, model, qtool, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    spec = {"linear:auto": {"bits": 4.25, "method": method, "calibration_limit": 2}}
    assert qtool("quantize", model, "--quant", spec, "-o", first).code == 0
    chosen = json.loads((first / "qtool.json").read_text())["spec"]
    assert "linear:auto" not in chosen
    assert qtool("quantize", model, "--quant", chosen, "-o", second).code == 0
    files = [[file.read_bytes() for file in sorted(each.glob("*.safetensors"))] for each in (first, second)]
    assert len(files[0]) == 4 and files[0] == files[1]


def size_spec(qtool, model, format, share):
    """A spec whose size lies this share of the way from the least that the format allows to the most."""
    spec = {"linear:auto": {"size": 1, "method": "rtn", "calibration_limit": 2, "calibration_seq_length": 64}}
    refusal = qtool("export", model, "--quant", spec, "--format", format).err
    least, most = map(parse_size, re.search(r"from (\S+) to (\S+)\. ", refusal).groups())
    return {"linear:auto": spec["linear:auto"] | {"size": round(least + share * (most - least))}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "format",
    [
        "compressed-tensors",
        "gguf",
        *(pytest.param(format, marks=pytest.mark.thorough) for format in ("so", "pt2", "pte")),
    ],
)
def test_a_size_holds_for_the_real_output(qtool, tmp_path, format):
    model = tiny.write(tmp_path / "m", hidden_size=256, intermediate_size=512, head_dim=64)
    spec = size_spec(qtool, model, format, 0.2)
    options = ["--format", format, "--max-kl", "none", "-o", "out", "--json"]
    output = Path(qtool("export", model, "--quant", spec, *options).json["path"])
    budget = spec["linear:auto"]["size"]
    margin = 1_000_000 if format in ("so", "pt2") else 0  # Their code's size depends on the compiler.
    assert 0.8 * budget - margin < size_on_disk(output) <= budget


@pytest.mark.parametrize("format", ["so", "pt2", "pte", "gguf"])
def test_a_size_counts_int3_as_int4_where_the_format_stores_it_so(model, format):
    sizing = Delivery(NativeModel(model), exporter_for(format), ExportSettings()).constraints.sizing
    int3, int4, int8 = (sizing.weight_bytes(DOWN[0], Scheme(bits=bits, groupsize=32)) for bits in (3, 4, 8))
    assert int4 < int8
    assert int3 < int4 if format in ("so", "pt2") else int3 == int4
