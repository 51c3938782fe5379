"""Data sets in the forms that trainers take, judged by the ids that transformers gives the same example."""

import csv
import json
import os
import tracemalloc
from pathlib import Path

import pytest
from tokenizers import Tokenizer, processors

from qtool import api
from qtool.data import read_documents, sequences
from qtool.data.rows import to_document
from qtool.errors import InputError
from qtool.models.native import NativeModel
from qtool.quantize.calibration import selection
from tests.helpers import tiny

BOS = "<|stop|>"
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% if documents %}{{ documents | tojson }}{% endif %}"
    "{% if enable_thinking is false %}/no_think{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.reasoning_content or '' }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
QUESTION = 'Name a river, "any",\nplease.'
ANSWER = " The Nile; it is long."
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": QUESTION}
ASSISTANT = {"role": "assistant", "content": ANSWER}
WRONG = {"role": "assistant", "content": "No."}
HUMAN = {"from": "human", "value": QUESTION}
GPT = {"from": "gpt", "value": ANSWER}
FUNCTION = {"name": "find", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "find", "arguments": {"kind": "river"}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
RESULT = {"role": "tool", "content": "Nile"}
THINKING = ASSISTANT | {"reasoning_content": "Africa has one."}
OPENAI_CALL = {"id": "1", "function": {"name": "find", "arguments": json.dumps(CALL["arguments"])}}
TALK = [USER, ASSISTANT]

# Each form's row, the conversation that it means, and the template's other inputs.
FORMS = {
    "alpaca": ({"instruction": QUESTION, "input": "", "output": ANSWER}, TALK, {}),
    "alpaca with every field": (
        {
            "instruction": "Name",
            "input": "one",
            "output": "4",
            "system": "Be brief.",
            "history": [[QUESTION, ANSWER]],
        },
        [SYSTEM, *TALK, {"role": "user", "content": "Name\none"}, {"role": "assistant", "content": "4"}],
        {},
    ),
    "an answer in JSON": (
        {"question": QUESTION, "answer": '[{"role": "user", "name": "Ada"}]'},
        [USER, {"role": "assistant", "content": '[{"role": "user", "name": "Ada"}]'}],
        {},
    ),
    "input and output": ({"input": QUESTION, "output": ANSWER}, TALK, {}),
    "sharegpt": ({"conversations": [HUMAN, GPT], "system": "Be brief."}, [SYSTEM, *TALK], {}),
    "sharegpt with tools": (
        {
            "conversations": [
                HUMAN,
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "Nile"},
                GPT | {"reasoning_content": "Africa has one."},
            ],
            "tools": json.dumps([FUNCTION]),
        },
        [USER, CALLING, RESULT, THINKING],
        {"tools": TOOLS},
    ),
    "openai with tools": (
        {"messages": [USER, {"role": "assistant", "tool_calls": [OPENAI_CALL]}, RESULT], "tools": TOOLS},
        [USER, CALLING, RESULT],
        {"tools": TOOLS},
    ),
    "template variables": (
        {"messages": TALK, "chat_template_kwargs": {"enable_thinking": False}, "documents": [{"text": "a"}]},
        TALK,
        {"enable_thinking": False, "documents": [{"text": "a"}]},
    ),
    "prompt and completion": ({"prompt": [USER], "completion": [THINKING]}, [USER, THINKING], {}),
    "prompt alone": ({"prompt": [USER], "answer": "Nile"}, [USER], {"add_generation_prompt": True}),
    "preference": ({"prompt": [USER], "chosen": [ASSISTANT], "rejected": [WRONG]}, TALK, {}),
    "implicit preference": ({"chosen": TALK, "rejected": [USER, WRONG]}, TALK, {}),
    "repeated prompt": ({"prompt": QUESTION, "chosen": TALK, "rejected": [USER, WRONG]}, TALK, {}),
    "sharegpt preference": ({"conversations": [HUMAN], "chosen": GPT, "rejected": HUMAN}, TALK, {}),
}


def save_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def save_array(path, rows):
    path.write_text(json.dumps(rows, indent=2))


def save_table(path, rows, delimiter=","):
    """As pandas does, which writes a list as Python prints it."""
    with path.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def save_parquet(path, rows):
    import pyarrow
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


SAVERS = {
    "a.jsonl": save_lines,
    "a.json": save_array,
    "array": save_array,
    "wrapped.json": lambda path, rows: path.write_text(json.dumps({"version": 1, "data": rows})),
    "a.csv": save_table,
    "semicolons.csv": lambda path, rows: save_table(path, rows, ";"),
    "a.tsv": lambda path, rows: save_table(path, rows, "\t"),
    "a.parquet": save_parquet,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose tokenizer and template both put a BOS first, as Llama's do."""
    folder = tiny.write(tmp_path_factory.mktemp("forms") / "model")
    words = Tokenizer.from_str(tiny.tokenizer_json())
    words.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, tiny.SECOND_END)])
    words.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": BOS, "eos_token": "<|end|>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return NativeModel(folder).tokenizer


@pytest.fixture(scope="module")
def judge(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


def read(path, tokenizer, length=512):
    return [ids for document in read_documents(Path(path)) for ids in sequences(document, tokenizer, length)]


def chat_ids(judge, messages, **variables):
    return judge.apply_chat_template(messages, return_dict=False, **variables)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_each_kind_of_file(tokenizer, judge, tmp_path, form):
    row, messages, variables = FORMS[form]
    wanted = [chat_ids(judge, messages, **variables)] * 2
    for name, save in SAVERS.items():
        save(tmp_path / name, [row, row])
        assert read(tmp_path / name, tokenizer) == wanted, name
    assert selection.choose([tmp_path / "a.json"], tokenizer, 4, 512, seed=0).sequences == wanted


@pytest.mark.parametrize("answer", ["completion", "chosen"])
@pytest.mark.parametrize("end", ["", "<|end|>"])
def test_a_text_prompt_and_its_completion_are_joined_and_end_in_one_eos(
    tokenizer, judge, tmp_path, answer, end
):
    for name, save in SAVERS.items():
        save(tmp_path / name, [{"prompt": QUESTION, answer: ANSWER + end}])
        assert read(tmp_path / name, tokenizer) == [judge.encode(QUESTION + ANSWER + "<|end|>")], name


def test_alpaca_has_its_own_prompt_where_there_is_no_template(model, tmp_path):
    (model / "chat_template.jinja").unlink()
    tokenizer = NativeModel(model).tokenizer
    save_array(tmp_path / "a.json", [FORMS["alpaca"][0]])
    [ids] = read(tmp_path / "a.json", tokenizer)
    assert tokenizer.decode(ids).endswith(f"\n\n### Instruction:\n{QUESTION}\n\n### Response:\n{ANSWER}")
    assert ids[-1] == tiny.END


@pytest.mark.parametrize("name", SAVERS)
def test_a_column_can_be_named(tokenizer, judge, tmp_path, name):
    SAVERS[name](tmp_path / name, [{"Body": QUESTION, "turns": TALK, "text": "not this"}])
    assert read(tmp_path / f"{name}#body", tokenizer) == [judge.encode(QUESTION)]
    assert read(tmp_path / f"{name}#turns", tokenizer) == [chat_ids(judge, TALK)]
    with pytest.raises(InputError, match="no 'bdy'"):
        read(tmp_path / f"{name}#bdy", tokenizer)


def test_a_file_whose_name_holds_the_mark_is_taken_whole(tokenizer, judge, tmp_path):
    (tmp_path / "notes").write_text("other")
    (tmp_path / "notes#2").write_text(QUESTION)
    assert read(tmp_path / "notes#2", tokenizer) == [judge.encode(QUESTION)]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", "id,body\n1,a\n", r"\['id', 'body'\].*#body"),
        ("a.csv", "id,kind,body\n1,text,a\n2,code,b\n", "none that qtool knows"),
        ("a.csv", "Just a line of prose.\n", "none that qtool knows"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "Line 3 .* 3 cells"),
        ("a.csv", "id,text\n1\n", "Line 2 .* 1 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "Line 2 .* not valid CSV"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.csv", 'messages\n"[{""role"": "\n', "Line 2 .* not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "reply": "b"}', "none that qtool knows"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "more after the rows"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}], "tools": [1]}', "tools of the wrong"),
    ],
)
def test_what_cannot_be_read_is_refused_and_never_taken_as_text(tokenizer, tmp_path, name, data, words):
    (tmp_path / name).write_text(data)
    with pytest.raises(InputError, match=words):
        read(tmp_path / name, tokenizer)


@pytest.mark.parametrize(
    "data",
    [
        'id,text\n1,"a, b"\n',
        "Exported today\n\nid;text\n;\n1;a, b\n",
        'sep=,\nid, Text\n1, "a, b"\nid, Text\n',
        "text\na, b\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, data):
    (tmp_path / "a.csv").write_text(data)
    assert list(read_documents(tmp_path / "a.csv")) == ["a, b"]


@pytest.mark.parametrize("data", ['id,text\n1,"a, b"\n', '[\n{"text": "a, b"}]'])
def test_a_pipe_is_told_by_its_start(data):
    reading, writing = os.pipe()
    os.write(writing, data.encode())
    os.close(writing)
    assert list(read_documents(Path(f"/dev/fd/{reading}"))) == ["a, b"]
    os.close(reading)


@pytest.mark.parametrize(
    "text",
    [
        "[Chapter 1]\nText.",
        "Question, answer\nand so on",
        '{"name": "x"}\ncode',
        "# Title\n\ntext\n",
        "text\na",
    ],
)
def test_prose_and_code_stay_text(tokenizer, judge, tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert read(tmp_path / "a.txt", tokenizer) == [judge.encode(text)]


@pytest.mark.slow
def test_an_array_on_one_line_is_read_in_little_memory(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([{"text": '"]} the' * 200}] * 2000))
    tracemalloc.start()
    count = sum(document == '"]} the' * 200 for document in read_documents(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000
    assert peak < path.stat().st_size / 10


def test_text_that_is_templated_already_keeps_one_bos(folder, tokenizer, judge, tmp_path):
    text = judge.apply_chat_template(TALK, tokenize=False)
    wanted = chat_ids(judge, TALK)
    save_lines(tmp_path / "text.jsonl", [{"text": text}] * 2)
    save_lines(tmp_path / "ids.jsonl", [{"input_ids": wanted}] * 2)
    (tmp_path / "both.txt").write_text(text * 2)
    assert selection.choose([tmp_path / "text.jsonl"], tokenizer, 4, 512, seed=0).sequences == [wanted] * 2
    assert read(tmp_path / "both.txt", tokenizer) == [wanted * 2]
    assert read(tmp_path / "both.txt", tokenizer, length=len(wanted)) == [wanted] * 2
    loaded = api.load(folder)
    assert (
        api.evaluate(loaded, tmp_path / "text.jsonl").scores
        == api.evaluate(loaded, tmp_path / "ids.jsonl").scores
    )


def test_a_conversation_has_no_bos_that_its_template_does_not_write(folder, judge, tmp_path):
    tokenizer = NativeModel(folder).tokenizer
    tokenizer.chat_templates["default"] = tiny.TEMPLATE
    save_lines(tmp_path / "a.jsonl", [{"messages": TALK}])
    assert read(tmp_path / "a.jsonl", tokenizer) == [chat_ids(judge, TALK, chat_template=tiny.TEMPLATE)]


def test_a_role_that_the_template_leaves_out_is_refused(folder, tmp_path):
    tokenizer = NativeModel(folder).tokenizer
    tokenizer.chat_templates["default"] = (
        "{% for m in messages if m.role != 'bing' %}{{ m.content }}{% endfor %}"
    )
    save_lines(
        tmp_path / "a.jsonl", [{"conversations": [HUMAN, GPT | {"from": name}]} for name in ("ada", "bing")]
    )
    with pytest.raises(InputError, match=r"Line 2 .* 'bing'"):
        read(tmp_path / "a.jsonl", tokenizer)


@pytest.mark.slow
def test_no_output_names_a_calibration_file(qtool, model, text):
    secret = text.rename(text.with_name("acme-lawsuit.csv"))
    save_table(secret, [{"acme_notes": tiny.prose()[:3000]}])
    spec = {"linear:int4-gptq": {"groupsize": 32, "calibration_limit": 4}}
    result = qtool(
        "export",
        model,
        "--quant",
        spec,
        "--calibration",
        f"{secret}#acme_notes",
        "--format",
        "compressed-tensors",
        "-o",
        "out",
    )
    assert result.code == 0 and secret.name in result.err
    assert [file.name for file in Path("out").iterdir() if b"acme" in file.read_bytes()] == []
    assert json.loads(Path("out/qtool.json").read_text())["calibration"]["source"] == ["a local file"]


def test_file_names_in_an_older_manifest_are_not_passed_on(model, tmp_path):
    manifest = api.quantize(model, "int8", tmp_path / "old", verify=False).manifest
    manifest["calibration"] = {"source": ["acme-lawsuit.jsonl", "wikitext", "open/data"], "tokens": 512}
    (tmp_path / "old" / "qtool.json").write_text(json.dumps(manifest))
    written = api.export(tmp_path / "old", output=tmp_path / "new", format="compressed-tensors", verify=False)
    assert written.manifest["calibration"]["source"] == ["a local file", "wikitext", "open/data"]
    assert [file.name for file in written.path.iterdir() if b"acme" in file.read_bytes()] == []


@pytest.mark.parametrize("name", ["context", "input"])
def test_the_text_that_a_question_is_about_is_kept(name):
    row = {"question": "Which tide?", name: "A table of tides.", "answer": "The spring tide."}
    contents = [message["content"] for message in to_document(row, "Row 1").messages]
    assert contents == ["Which tide?\nA table of tides.", "The spring tide."]
