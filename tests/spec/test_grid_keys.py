"""The keys of each grid, and the options that a plan fills in for them."""

import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from qtool.errors import InputError
from qtool.quantize.fitting import fitted, misfits
from qtool.spec import Scheme, load_spec, parse_spec
from qtool.spec.constraints import ANY, FormatConstraints, weights_only
from qtool.spec.grids import FLOAT8, IQ4_NL, IQ4_XS, K_QUANTS, MXFP4
from qtool.spec.rule import rule_for
from tests.helpers.matrices import EVERY_GRID

SHAPES = {"up": (512, 256), "down": (256, 512)}
FLOAT_INPUTS = FormatConstraints("GGUF", lambda module, scheme, shape: weights_only(scheme), grids=None)
FREE_OFFSETS = FormatConstraints(grids=None, free_offsets=True)


def rule_of(text):
    [rule] = load_spec(text).rules.values()
    return rule


@pytest.mark.parametrize("grid", [*K_QUANTS, IQ4_NL, IQ4_XS, MXFP4])
def test_a_scheme_is_as_large_as_in_gguf(grid):
    block, size = GGML_QUANT_SIZES[GGMLQuantizationType[grid.upper()]]
    assert Scheme.on(grid).bytes((3, 512), itemsize=2) == 3 * 512 // block * size


@pytest.mark.parametrize(
    ("text", "constraints", "scheme", "method"),
    [
        ("{linear:Q4-K:{}}", ANY, "q4_k", "gptq"),
        ("{linear:iq4_nl:{groupsize:64,method:rtn}}", ANY, "iq4_nl-g64", "rtn"),
        ("{linear:affine8:{}}", ANY, "affine8-g64", "gptq"),
        ("{linear:int5-awq:{}}", ANY, "int5-g128-asym", "awq"),
        ("{linear:fp8_block:{}}", ANY, "fp8_block-act-fp8-group", "rtn"),
        ("{linear:nvfp4:{method:rtn,calibration_limit:4}}", ANY, "nvfp4-act-nvfp4", "rtn"),
        ("{linear:nvfp4:{activations:float}}", ANY, "nvfp4", "gptq"),
        ("{linear:mxfp4:{}}", FLOAT_INPUTS, "mxfp4", "gptq"),
        ("{linear:mxfp4:{activations:rounded}}", FLOAT_INPUTS, "mxfp4-act-mxfp4", "gptq"),
        ("{linear:nvfp4:{method:rtn}}", FLOAT_INPUTS, "nvfp4", "rtn"),
        ("{linear:nvfp4:{method:rtn,tune:true}}", FLOAT_INPUTS, "nvfp4-act-nvfp4", "rtn"),
        ("{embedding:{grid:Q6-K}}", ANY, "q6_k", "rtn"),
        ("{head:{grid:affine,bitwidth:3,method:gptq}}", ANY, "affine3-g64", "gptq"),
        ("{linear:int4-gptq:{percdamp:0.1,tune:true}}", FREE_OFFSETS, "affine4-g64", "gptq"),
        ("{linear:int3:{groupsize:32}}", FREE_OFFSETS, "affine3-g32", "rtn"),
        ("{embedding:{}}", FREE_OFFSETS, "affine8-g64", "rtn"),
        ("{linear:int4:{symmetric:true}}", FREE_OFFSETS, "int4-g128", "rtn"),
        ("{linear:int4-awq:{}}", FREE_OFFSETS, "int4-g128-asym", "awq"),
    ],
)
def test_a_key_gives_its_scheme_and_reads_back(text, constraints, scheme, method):
    given = rule_of(text)
    rule = fitted(given, SHAPES, "the key", constraints)
    assert (str(rule.scheme), rule.method) == (scheme, method)
    assert given.options.data(brief=True).items() <= rule.options.data().items()
    [again] = parse_spec(rule.data()).rules.values()
    assert (again.scheme, again.method) == (rule.scheme, method)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{linear:q4_k:{groupsize:64}}", "Q4_K has groups of 32. Remove 'groupsize'"),
        ("{linear:iq4_nl:{groupsize:0}}", "groups of 32, or a multiple"),
        ("{linear:q4_k:{bitwidth:5}}", "use 'linear:q5_k'"),
        ("{linear:q4_k:{method:awq}}", 'It must be "rtn" or "gptq"'),
        ("{linear:q4_k:{symmetric:false}}", "no zero point"),
        ("{linear:q4_k:{method:rtn,tune:true}}", "'tune' has no effect"),
        ("{embedding:{grid:q6_k,bitwidth:8}}", "contradicts the grid q6_k"),
        ("{embedding:{grid:q7_k}}", "It must be one of int, affine"),
    ],
)
def test_options_that_contradict_the_grid_are_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        load_spec(text)


def test_giving_up_rounded_activations_is_said(caplog):
    caplog.set_level("INFO", logger="qtool")
    fitted(rule_of("{linear:mxfp4:{}}"), SHAPES, "the key", ANY)
    fitted(rule_of("{linear:mxfp4:{activations:float}}"), SHAPES, "the key", FLOAT_INPUTS)
    assert not caplog.messages
    fitted(rule_of("{linear:mxfp4:{}}"), SHAPES, "the key", FLOAT_INPUTS)
    assert caplog.messages == [
        "To suit GGUF, the key quantizes only the weights, and activations stay float."
    ]


def test_a_width_that_is_not_whole_super_blocks_is_refused_or_left_float():
    rule = rule_of("{linear:q3_k:{}}")
    shapes = SHAPES | {"odd": (32, 576)}
    with pytest.raises(InputError, match=r"multiples of 256, unlike that of odd \(576\)"):
        fitted(rule, shapes, "the key", ANY)
    assert misfits(rule, shapes, ANY) == {"odd": "linear whose width, 576, is not a multiple of 256"}


@pytest.mark.parametrize("method", ["rtn", "gptq"])
@pytest.mark.parametrize("key", [None, "head"])
def test_every_scheme_of_weights_alone_has_a_rule(method, key):
    for scheme in EVERY_GRID:
        if scheme.type != FLOAT8:
            rule = rule_for(scheme, method, key, {"percdamp": 0.5})
            assert (rule.scheme, rule.method) == (scheme, method)
            assert rule.options.data().get("percdamp") == (0.5 if method == "gptq" else None)
