"""Reading and checking specs."""

import io
import json
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qtool.errors import InputError
from qtool.spec import Scheme, json_schema, load_spec, parse_device, parse_dtype, presets
from qtool.spec.keys import ALIASES, KEYS
from qtool.spec.syntax import parse_relaxed

CLEAN = '{"linear:int4-gptq": {"groupsize": 32}}'
RESOLVED = {
    "linear:int4-gptq": {
        "groupsize": 32,
        "symmetric": True,
        "tune": False,
        "percdamp": 0.01,
        "blocksize": 128,
        "actorder": True,
        "equalize": True,
    }
}
seeded = settings(derandomize=True, database=None, deadline=None)


def refusal(argument):
    with pytest.raises(InputError) as caught:
        load_spec(argument)
    return str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        '<"linear:int4-gptq":<"groupsize":32>>',
        "{'linear:int4-gptq': {'groupsize': 32, 'actorder': True}}",
        "{“linear:int4-gptq”: {‘groupsize’:\u00a032}}",
        '{"linear:int4-gptq”: {”groupsize”: 32}}',
        '{"linear:gptq": {"group_size": 32}}',
        '{"linear:int4-gptq": {"groupsize": 32,},}',
        '// it\'s small\n{"linear:int4-gptq": /* {a} */ {"groupsize": 32// b\n}} # c',
        "{linear:int4-gptq:{groupsize:32}}",
        "<linear:int4-gptq: <groupsize: 32>>",
        "'{linear:int4-gptq:{groupsize:32}}'",
        r"{\"linear:int4-gptq\":{\"groupsize\":32}}",
        "\ufeff" + CLEAN,
        CLEAN + " " * 5000,
        '{"linear:int4-gptq": {"groupsize": 32, "bitwidth": 4, "inner_k_tiles": 8, "padding_allowed": true,'
        '"packed": false, "pad_calibration_inputs": false, "calibration_tasks": []}}',
    ],
    ids=range(15),
)
def test_every_spelling_gives_the_clean_form(text):
    assert load_spec(text).data() == RESOLVED


def test_a_whole_spec_survives_losing_its_quotes():
    text = json.dumps(
        {
            "linear:int8": {"node_type": "!output", "groupsize": -1},
            "overrides": [
                {"match": "model.layers.[0-3].*", "use": {"linear:gptq": {"percdamp": 1e-5}}},
                {"match": "*.down_proj", "use": None},
            ],
            "precision": {"dtype": "bf16"},
            "executor": {"accelerator": "cuda:1"},
        },
        separators=(",", ":"),
    )
    spec = load_spec(text.replace('"', ""))
    assert spec == load_spec(text)
    assert (spec.dtype, spec.device) == ("bfloat16", "cuda:1")
    assert [item.match for item in spec.overrides] == ["model.layers.[0-3].*", "*.down_proj"]


def test_strings_are_left_alone():
    assert parse_relaxed("<'a': \"<b>, // “c” #\", 'd': 'it\\'s \"e\"'>", "x") == {
        "a": "<b>, // “c” #",
        "d": 'it\'s "e"',
    }


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(-1e30, 1e30) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.slow
@seeded
@given(JSON, st.booleans())
def test_strict_json_keeps_its_meaning(value, ascii_only):
    assert parse_relaxed(json.dumps(value, ensure_ascii=ascii_only), "x") == value


@seeded
@given(st.lists(st.sampled_from([*"{}<>[]:,\"'\\/*#“ \n", "head", "overrides", "use", "null", "8"])))
def test_garbage_is_never_a_crash(pieces):
    try:
        load_spec("{" + "".join(pieces))
    except InputError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_files_and_stdin_in_any_encoding(encoding, tmp_path, monkeypatch):
    data = (CLEAN + "\r\n").encode(encoding)
    (tmp_path / "my {spec}.json").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert load_spec(str(tmp_path / "my {spec}.json")).data() == RESOLVED
    assert load_spec("-").data() == RESOLVED


def test_a_broken_file_is_named_with_the_place(tmp_path):
    path = tmp_path / "spec.json"
    path.write_text('{\n "linear:int4": {}\n "head": {}\n}')
    assert f"{path}: expected ',' or '}}' at line 3, column 2" in refusal(str(path))
    path.write_text("")
    assert "expected a value at line 1, column 1" in refusal(str(path))


def test_presets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert {"cuda", "desktop", "int4", "int8", "mobile"} <= set(presets())
    assert all(load_spec(name).quantizes for name in presets())
    assert (load_spec("cuda").dtype, load_spec("cuda").device) == ("fast", "cuda")
    (tmp_path / "int4").mkdir()
    assert load_spec("int4").rules["linear:int4"].scheme == Scheme(bits=4, groupsize=32)
    (tmp_path / "int8").write_text(CLEAN)
    assert load_spec("int8").data() == RESOLVED


@pytest.mark.parametrize("size", ["0", "-1", "null"])
def test_per_channel_spellings(size):
    spec = load_spec(f'{{"linear:int4": {{"groupsize": {size}}}}}')
    assert spec.rules["linear:int4"].scheme == Scheme(bits=4, groupsize=None)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("groupsize", value) for value in (7, 1, -2, True, False, "big", 32.5, [32])],
        *[("percdamp", value) for value in (-0.1, 2, True, "0.1")],
        ("blocksize", 0),
        ("actorder", 1),
        ("symmetric", "no"),
        ("calibration_limit", 0),
        ("calibration_seq_length", -5),
        *[("calibration_tasks", value) for value in ("wikitext", [""], [1], ["a", "a"])],
        ("bitwidth", 7),
        ("node_type", "head"),
    ],
)
def test_bad_values_are_refused_by_name(option, value):
    message = refusal(json.dumps({"linear:gptq": {option: value}}))
    assert message.startswith(f"'{option}' in 'linear:gptq' cannot be {json.dumps(value)}. It must be ")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{linear:int4-gtpq:{}}", "Did you mean 'linear:int4-gptq'?"),
        ("{embeding:{}}", "Did you mean 'embedding'?"),
        ("{overides:[]}", "Did you mean 'overrides'?"),
        ("{linear:int4:{groupsze:32}}", "Did you mean 'groupsize'?"),
        ("{linear:int4:{percdamp:0.1}}", "Unknown key 'percdamp' in 'linear:int4'"),
        ("{embedding:{node_type:output}}", "Unknown key 'node_type' in 'embedding'"),
        ("{precision:{dtpye:bf16}}", "Did you mean 'dtype'?"),
        ("{head:{},head:{}}", "'head' is given twice"),
        ("{head:{groupsize:32,groupsize:64}}", "'groupsize' is given twice"),
        ("{head:{groupsize:32,group_size:32}}", "'groupsize' is given twice"),
        ("{linear:gptq:{},linear:int4-gptq:{}}", "'linear:int4-gptq' is given twice"),
        ("{linear:int4:{},linear:int8:{}}", "'linear:int4' and 'linear:int8' both apply to the blocks"),
        ("{linear:int4:{node_type:*},head:{}}", "both apply to the head"),
        ("{linear:int8-gptq:{bitwidth:4}}", "use 'linear:int4-gptq'"),
        ("{linear:gptq:{percdamp:NaN}}", "'percdamp'"),
        ("{linear:gptq:{percdamp:1e999}}", "'percdamp'"),
        ("{linear:hqq:{bitwidth:8}}", "contradicts 'linear:hqq'. Remove it."),
        ("{embedding:{bitwidth:7}}", "It must be 2, 3, 4, 5, 6 or 8"),
        ("{linear:fp8:{groupsize:32}}", "FP8 weights have one scale a row"),
        ("{linear:fp8:{symmetric:false}}", "no zero point"),
        ("{linear:a8w4dq:{symmetric:false}}", "no zero point"),
        ("{linear:fp8:{calibration_limit:4}}", 'or add "activations": "static"'),
        ("{linear:a8w4dq:{calibration_limit:4}}", "'calibration_limit' has no effect in 'linear:a8w4dq'"),
        ("{linear:a8w4dq:{method:awq,percdamp:0.1}}", 'or add "method": "gptq".'),
        ("{linear:auto:{bits:4,method:rtn,actorder:true}}", "'actorder' has no effect"),
        ("{linear:hqq:{calibration_limit:4}}", "Unknown key 'calibration_limit'"),
        ("{linear:int8-sq:{alpha:1.5}}", "from 0 to 1"),
        ("{kv_cache:{dtype:int8}}", 'It must be "fp8"'),
        ("{linear:auto:{}}", "exactly one budget"),
        ("{linear:auto:{bits:4,size:1GB}}", "exactly one budget"),
        ("{linear:auto:{bits:1e999}}", "a positive number"),
        ("{linear:auto:{size:5G}}", 'such as "5GiB"'),
        ("{linear:auto:{size:0}}", 'such as "5GiB"'),
        ("{linear:auto:{bits:4},linear:int4:{}}", "both apply to the blocks"),
        ("linear:auto", '{"linear:auto": {"bits": 4.25}}'),
        (
            "{linear:gptq:{calibration_tasks:[a]},kv_cache:{calibration_tasks:[b]}}",
            """'calibration_tasks' is given as ["a"] and ["b"]""",
        ),
        ('{"linear:int4": null}', "Expected an object for 'linear:int4'"),
        ("{precision:bf16}", '{"dtype": "bfloat16"}'),
        ("{executor:{}}", "'accelerator' in 'executor' is missing"),
        ("{overrides:{}}", "'overrides' must be a list"),
        ("{overrides:[{match:x}]}", "'use' in overrides[0] is missing"),
        ("{overrides:[{match:x,use:{}}]}", "It must be one key"),
        ("{overrides:[{match:x,use:{kv_cache:{}}}]}", "Move it to the top"),
        ("{overrides:[{match:x,use:{linear:int4:{node_type:*}}}]}", "'node_type' has no meaning"),
        (
            "{linear:gptq:{calibration_limit:8},overrides:[{match:x,use:{linear:gptq:{calibration_limit:4}}}]}",
            "'calibration_limit' is given as 4 and 8",
        ),
        ("{linear:int4:{groupsize:32}", "shell's quoting"),
        ("{head:{}} {}", "expected the end"),
        pytest.param("{head:" + "[" * 5000, "less nesting", id="deep"),
        ("[{}]", "Expected an object for the spec"),
        ("moblie", "Did you mean 'mobile'?"),
        ("config/data/desktop.json", "Did you mean 'desktop'?"),
        ("", "The presets are: cuda, "),
    ],
)
def test_refusals_give_the_cause(text, expected):
    assert expected in refusal(text)


@pytest.mark.parametrize(
    ("size", "count"), [("5GiB", 5 << 30), ("1.1 gb", 1_100_000_000), ("3KiB", 3072), ("70B", 70), (9, 9)]
)
def test_sizes(size, count):
    assert load_spec(json.dumps({"linear:auto": {"size": size}})).auto.size_bytes == count


def test_a_spec_need_not_quantize():
    spec = load_spec('{"precision": {"dtype": "half"}, "executor": {"accelerator": "fast"}}')
    assert (spec.quantizes, spec.dtype, spec.device) == (False, "float16", "fast")
    assert (load_spec("{}").quantizes, load_spec("{}").dtype, load_spec("{}").device) == (False, None, None)


def test_dtypes():
    assert {parse_dtype(name) for name in ("float32", "fp32", "float")} == {"float32"}
    assert {parse_dtype(name) for name in ("float16", "FP16", "half")} == {"float16"}
    assert {parse_dtype(name) for name in ("bfloat16", "bf16", "torch.bfloat16")} == {"bfloat16"}
    assert {parse_dtype(name) for name in ("fast", "fast16")} == {"fast"}
    with pytest.raises(InputError, match=r"Unknown dtype 'int8'.*float32, fp32"):
        parse_dtype("int8")


def test_devices():
    names = ["cpu", "cuda", "cuda:0", "cuda:12", "xpu", "mps", "fast"]
    assert [parse_device(name.upper()) for name in names] == names
    for name in ("gpu", "cuda:", "cuda:-1", "cuda:01", "cpu:0", ""):
        with pytest.raises(InputError, match="cpu, cuda, cuda:N, xpu, mps, fast"):
            parse_device(name)


def test_the_schema_describes_every_key():
    schema = json.loads(json.dumps(json_schema()))
    others = {"linear:auto", "kv_cache", "overrides", "rebalance", "precision", "executor"}
    assert set(schema["properties"]) == {*KEYS, *ALIASES, *others}
    assert set(re.findall(r"#/\$defs/(\w+)", json.dumps(schema))) == set(schema["$defs"])
    gptq = schema["$defs"][schema["properties"]["linear:gptq"]["$ref"].split("/")[-1]]
    assert gptq["properties"]["percdamp"]["default"] == 0.01
    assert gptq["additionalProperties"] is False


def test_planning_does_not_import_torch():
    code = "import sys, qtool.quantize.plan; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
