"""Files and folders as people really have them give the clean one's result, or a message with the cause."""

import codecs
import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qtool import api
from qtool.data import Conversation, read_documents
from qtool.spec import load_spec
from qtool.system.relaxed_json import strict_json
from tests.helpers import tiny
from tests.helpers.quantizing import GPTQ, contents

SAVED = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
}
EDITED = {
    "blank rows": lambda text: ("\n \n" + text.replace("\n", "\n\n")).encode(),
    "comments": lambda text: ('// it\'s "mine"\n' + text.replace("\n", " /* a, } */ # b\n")).encode(),
    "trailing commas": lambda text: (text[:-2] + ",\n}").encode(),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", SAVED | EDITED)
def test_a_models_small_files_give_the_same_model_and_an_output_that_others_can_read(qtool, model, how):
    from transformers import AutoTokenizer

    clean = api.quantize(model, "int4", "clean")
    for file in model.glob("*.json"):
        if how in SAVED or file.name != "tokenizer.json":
            text = json.dumps(json.loads(file.read_bytes()), indent=1, ensure_ascii=False)
            file.write_bytes((SAVED | EDITED)[how](text))
    if how in SAVED:
        (model / "chat_template.jinja").write_bytes(SAVED[how](tiny.TEMPLATE))
    apart = {"checksums": None}  # A small file that others can read as it is keeps its bytes.
    assert api.quantize(model, "int4", "out").manifest | apart == clean.manifest | apart
    for name, data in contents("out").items():
        expected = Path("clean", name).read_bytes()
        assert name.endswith(("jinja", "qtool.json")) or (
            json.loads(data.decode()) == json.loads(expected) if name.endswith(".json") else data == expected
        )
    turns = [{"role": "user", "content": "The man"}]
    ids = AutoTokenizer.from_pretrained("out").apply_chat_template(turns, add_generation_prompt=True)[
        "input_ids"
    ]
    assert (
        ids == api.load(model).tokenizer.encode_chat(turns) == api.load("clean").tokenizer.encode_chat(turns)
    )


@pytest.mark.parametrize(
    "key", ["Rope_Theta", "TIE_WORD_EMBEDDINGS", "Attention_Bias", "Quantization_Config"]
)
def test_a_setting_in_another_case_is_named_and_never_passed_over(qtool, model, key):
    qtool("inspect", tiny.configure(model, **{key: 1})).refused(2, key, key.lower())


def test_a_stop_token_in_another_case_too(qtool, model):
    (model / "generation_config.json").write_text('{"EOS_token_id": 7}')
    qtool("generate", model, "--prompt", "a").refused(2, "EOS_token_id", "eos_token_id")


def test_a_spec_in_any_case():
    clean = json.dumps(
        {
            "linear:a8w4dq": {"groupsize": 32, "method": "gptq", "actorder": False},
            "precision": {"dtype": "bf16"},
            "overrides": [{"match": "*.0.*", "use": {"linear:int8": {}}}, {"match": "*.1.*", "use": None}],
        }
    )
    assert load_spec(clean.upper()) == load_spec(clean)
    assert load_spec("Desktop") == load_spec("desktop")


ROWS = '{"text": "A // b, }"}\n{"messages": [{"role": "user", "content": "Hi"}]}\n'


@pytest.mark.parametrize(
    "data",
    [
        *(save(ROWS) for save in SAVED.values()),
        EDITED["blank rows"](ROWS),
        EDITED["comments"](ROWS),
        ROWS.replace('"}', '",}').replace("}\n", "},\n").encode(),
        b'{"Text": "A // b, }"}\n{"MESSAGES": [{"Role": "User", "Content": "Hi"}]}',
    ],
)
def test_rows_of_text(tmp_path, data):
    (file := tmp_path / "rows.JSONL").write_bytes(data)
    assert list(read_documents(file)) == ["A // b, }", Conversation([{"role": "user", "content": "Hi"}])]


def test_rows_after_a_comment_are_still_rows_and_a_long_comment_hides_none(tmp_path):
    (file := tmp_path / "rows.txt").write_text('// mine\n{"text": "a"}\n')
    assert list(read_documents(file)) == ["a"]
    file.write_text('{"text": "a"}\n/* off\n{"text": "b"}\n// */\n')
    assert list(read_documents(file)) == ["a"]
    file.write_text('{"text": "a"}\n/* off\n{"text": "b"}\n')
    with pytest.raises(api.InputError, match=r"Line 2 .* comment that never ends"):
        list(read_documents(file))


@pytest.mark.slow
@pytest.mark.parametrize("how", SAVED)
def test_evaluation_text(qtool, model, text, how):
    Path("saved.txt").write_bytes(SAVED[how](text.read_text(encoding="utf-8")))
    loaded = api.load(model)
    assert api.evaluate(loaded, "saved.txt", limit=2).scores == api.evaluate(loaded, text, limit=2).scores


VALUES = st.recursive(
    st.none() | st.integers() | st.text('/*#,}]"\\\n a'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("/*,}"), inner),
    max_leaves=8,
)


@pytest.mark.slow
@given(VALUES)
@settings(derandomize=True, deadline=None, database=None)
def test_strict_json_is_left_alone(value):
    assert strict_json(text := json.dumps(value, indent=1)) == text


@pytest.mark.slow
def test_awkward_paths_links_read_only_sources_and_strangers_files(qtool, model, text, tmp_path):
    expected = api.quantize(model, GPTQ, "clean", calibration=text)
    home = tmp_path / "Zoë's [1] (copy) $HOME *"
    (source := home / "tiny").mkdir(parents=True)
    for number, file in enumerate(sorted(model.iterdir())):  # as in the Hub's cache
        (source / file.name).symlink_to(os.path.relpath(shutil.copy(file, home / f"blob{number}"), source))
    for name in (
        ".DS_Store",
        "._model.safetensors",
        "Thumbs.db",
        "training_args.bin",
        "config.json.bak",
        "train.py",
    ):
        (source / name).write_bytes(b"\0\5\26\7raise SystemExit")
    for name in (".git", "onnx", "old.safetensors"):
        (source / name).mkdir()
    (home / "link").symlink_to(source)
    (home / "spec [a].json").write_text(json.dumps(GPTQ))
    before = {path: path.lstat().st_mtime_ns for path in [source, *source.iterdir()]}
    for path in before:
        path.chmod(0o555)
    options = ["--quant", home / "spec [a].json", "--calibration", shutil.copy(text, home)]
    assert qtool("quantize", home / "link", *options, "-o", home / "öut [2]").code == 0
    assert contents(home / "öut [2]") == contents(expected.path)
    assert before == {path: path.lstat().st_mtime_ns for path in [source, *source.iterdir()]}
    (home / "öut [2]" / ".DS_Store").touch()
    for output in ("日本.gguf", "日本"):
        api.export(home / "öut [2]", output=home / output, format="gguf" if "." in output else "awq")
        assert api.generate(home / output, "a", max_new_tokens=1).samples


def test_a_path_that_is_not_unicode_is_named(qtool, model):
    odd = os.fsdecode(b"caf\xe9")
    qtool("quantize", model, "--quant", "int4", "-o", odd).refused(2, "not UTF-8")
    qtool("inspect", model.rename(odd)).refused(2, "not UTF-8")


def test_a_pipe_in_the_place_of_a_file_does_not_hang(qtool, model):
    for name, words in (("model.safetensors", "not a plain file"), ("config.json", "not a plain file")):
        (model / name).unlink()
        os.mkfifo(model / name)
        qtool("inspect", model).refused(2, words)
    qtool("inspect", model / "config.json").refused(2, "a pipe")
