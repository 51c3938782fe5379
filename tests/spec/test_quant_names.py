"""The short names that --quant takes, and what is suggested for a name that it does not."""

import re

import pytest

from qtool.errors import InputError
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.linears import LinearInfo, Role
from qtool.quantize.plan import make_plan
from qtool.spec import load_spec, parse_spec, presets
from qtool.spec.keys import KEYS
from qtool.spec.names import LLAMA_CPP

LINEAR = "model.layers.0.mlp.up_proj"


def recipes(name, width=256, tied=False):
    linears = {
        EMBEDDING: LinearInfo(EMBEDDING, (512, width), Role.EMBEDDING),
        LINEAR: LinearInfo(LINEAR, (512, width), Role.UP, block=0),
        HEAD: LinearInfo(HEAD, (512, width), Role.HEAD),
    }
    return make_plan(load_spec(name), linears, tied=tied).recipes


def refusal(name):
    with pytest.raises(InputError) as caught:
        load_spec(name)
    return str(caught.value)


@pytest.mark.parametrize(
    "name, method, scheme",
    [
        ("int4-gptq", "gptq", "int4-g128"),
        ("INT4_GPTQ", "gptq", "int4-g128"),
        ("gptq", "gptq", "int4-g128"),
        ("awq", "awq", "int4-g128-asym"),
        ("hqq", "hqq", "int4-g128-asym"),
        ("W4A16", "gptq", "int4-g128"),
        ("w8a8", "smoothquant", "int8-channel-act-int8"),
        ("w8a16", "rtn", "int8-channel"),
        ("NVFP4", "gptq", "nvfp4-act-nvfp4"),
        ("nvfp4a16", "gptq", "nvfp4"),
        ("mxfp4", "gptq", "mxfp4-act-mxfp4"),
        ("FP8_BLOCK", "rtn", "fp8_block-act-fp8-group"),
        ("q4-k", "gptq", "q4_k"),
        ("linear:q2_k", "gptq", "q2_k"),
        ("FP8_DYNAMIC", "rtn", "fp8-channel-act-fp8"),
        ("Q4_0", "gptq", "int4-g32"),
        ("q8_0", "rtn", "int8-g32"),
        ("int4", "rtn", "int4-g32"),
        ("linear:int4", "rtn", "int4-g128"),
    ],
)
def test_a_name_means_this(name, method, scheme):
    recipe = recipes(name)[LINEAR]
    assert (recipe.method, str(recipe.scheme)) == (method, scheme)


def test_every_key_is_a_name():
    taken = {*presets(), *LLAMA_CPP}
    for key in KEYS:
        name = key.removeprefix("linear:")
        assert load_spec(key if name in taken else name) == parse_spec({key: {}})


@pytest.mark.parametrize(
    "width, tied, embedding_bits, head_bits",
    [(256, False, 4, 4), (256, True, 4, 4), (576, False, 4, 8), (576, True, 8, 8)],
)
def test_q4_0_has_eight_bits_only_where_llama_cpp_has_them(width, tied, embedding_bits, head_bits):
    found = recipes("q4_0", width, tied)
    assert (found[EMBEDDING].scheme.bits, found[HEAD].scheme.bits) == (embedding_bits, head_bits)
    assert not tied or found[EMBEDDING] == found[HEAD]


@pytest.mark.parametrize(
    "typed, offered",
    [
        ("int4-gptk", "int4-gptq"),
        ("int4gptq", "int4-gptq"),
        ("gptq-int4", "int4-gptq"),
        ("int8-qs", None),
        ("int4-autoround", None),
        ("int7", None),
        ("int1-gptq", None),
        ("int", None),
        ("fp5", None),
        ("fp16", None),
        ("w4a4", None),
        ("{linear:int4-gptk:{}}", "linear:int4-gptq"),
        ("{linear:int7:{}}", None),
        ("{linear:int4-quip:{}}", None),
    ],
)
def test_a_suggestion_keeps_the_bits_and_the_method(typed, offered):
    assert re.findall(r"Did you mean '(.*?)'", refusal(typed)) == ([offered] if offered else [])


@pytest.mark.parametrize("name", LLAMA_CPP)
def test_llama_cpps_names_take_any_spelling(name):
    for spelled in (name, name.upper(), name.replace("_", "-")):
        assert load_spec(spelled).llama_cpp_name == name
    assert load_spec("linear:q2_k").llama_cpp_name is None
