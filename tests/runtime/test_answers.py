"""What shapes an answer: stop strings, penalties, schemas and tool calls."""

import json
import sys

import pydantic
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qtool import api
from qtool.models.native import NativeModel
from qtool.runtime.engine import Engine
from qtool.runtime.generation import Request
from qtool.runtime.grammar import Grammars
from qtool.runtime.penalties import Penalties
from qtool.runtime.sampling import Sampling
from qtool.runtime.stops import StopFinder
from qtool.runtime.tool_calls import PLAIN_JSON, Toolbox, ToolCall, find_call_form, parameters_of
from tests.helpers import tiny, tool_templates
from tests.helpers.drafters import Oracle, fix_costs
from tests.helpers.scripted_runner import Scripted
from tests.helpers.tool_templates import ARGUMENTS, FORMS, WEATHER

PROMPT = tiny.IDS[:9]


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=5)
    legs: int = pydantic.Field(ge=0, le=8)
    tame: list[bool] = pydantic.Field(min_length=3, max_length=5)


class Owner(pydantic.BaseModel, extra="forbid"):
    the_pet: Pet


def say(tokenizer, text, **more):
    """Return the completion and the streamed pieces of a model that says this text."""
    runner = Scripted([*tokenizer.encode(text), tiny.END])
    pieces = []
    return Engine(runner, tokenizer).complete(Request([5], 250, **more), pieces.append), pieces


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.lists(st.text("ab", max_size=3), max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
)
def test_no_part_of_a_stop_string_is_passed_on(pieces, stops):
    finder = StopFinder(stops)
    text = passed = ""
    for piece in pieces:
        text += piece
        passed += finder.push(piece)
        if finder.has_found:
            break
    end = min((text.find(stop) for stop in stops if stop in text), default=len(text))
    assert finder.has_found == (end < len(text))
    assert passed + finder.flush() == text[:end]


def test_a_stop_string_is_in_neither_the_stream_nor_the_logprobs(model):
    tokenizer = NativeModel(model).tokenizer
    completion, pieces = say(tokenizer, "1 23 2345", stops=["234"], logprobs=0)
    assert "".join(pieces) == completion.text == "1 23 "
    assert tokenizer.decode([each.token for each in completion.logprobs]) == "1 23"  # " 2" is one token.
    completion, _ = say(tokenizer, "1日", stops=["日"], logprobs=0)
    assert len(completion.logprobs) == 1
    assert say(tokenizer, "1 23", stops=["234"])[0].text == "1 23"


def test_the_repetition_penalty_is_transformers(model):
    ids = torch.tensor([PROMPT])
    judged = tiny.transformers_model(model).generate(
        ids,
        max_new_tokens=40,
        do_sample=False,
        repetition_penalty=1.3,
        suppress_tokens=range(tiny.TOKENS, 512),
    )
    engine = Engine(tiny.runner(model), NativeModel(model).tokenizer)
    penalized = engine.complete(Request(PROMPT, 40, penalties=Penalties(repetition=1.3))).tokens
    assert penalized == [token for token in judged[0, len(PROMPT) :].tolist() if token not in (0, 2)]
    assert penalized != engine.complete(Request(PROMPT, 40)).tokens


@pytest.mark.parametrize(
    ("penalties", "expected"),
    [
        (Penalties(presence=0.3), [5, 5, 5, 5]),
        (Penalties(presence=0.6), [5, 6, 5, 5]),
        (Penalties(frequency=0.3), [5, 5, 6, 5]),
        (Penalties(bias={6: 0.6}), [6, 6, 6, 6]),
    ],
)
def test_presence_and_frequency_count_only_the_answer(model, penalties, expected):
    runner = Scripted([])
    runner.forward = lambda *_: (9 * torch.eye(512)[5] + 8.5 * torch.eye(512)[6])[None]
    engine = Engine(runner, NativeModel(model).tokenizer)
    assert engine.complete(Request([5, 5, 5], 4, penalties=penalties)).tokens == expected


def test_a_schema_holds_with_each_kind_of_tokenizer(tokenizer):
    runner = Scripted([])
    generator = torch.Generator().manual_seed(0)
    runner.forward = lambda *_: torch.randn(1, 512, generator=generator)
    grammar = Grammars(tokenizer).of_schema(Owner.model_json_schema())
    for _ in range(3):
        completion = Engine(runner, tokenizer).complete(Request([5], 200, grammar=grammar, continues=False))
        Owner.model_validate_json(completion.text, strict=True)
        assert completion.stop_reason == "stop_token"


def test_only_a_whole_value_may_be_followed_by_a_stop_token(model):
    tokenizer = NativeModel(model).tokenizer
    grammar = Grammars(tokenizer).of_schema({"type": "integer", "minimum": 100})
    engine = Engine(Scripted([tiny.END] * 9, height=9), tokenizer)
    completion = engine.complete(Request([5], 9, grammar=grammar))
    assert (len(completion.text), completion.stop_reason) == (3, "stop_token")


@pytest.mark.parametrize("keywords", [{"uniqueItems": True}, {"type": "nonsense"}, {"$ref": "#/absent"}])
def test_a_schema_that_cannot_be_enforced_is_refused(model, keywords):
    with pytest.raises(api.InputError, match="cannot be held to this JSON schema"):
        Grammars(NativeModel(model).tokenizer).of_schema(
            {"type": "array", "x-guidance": {"lenient": True}} | keywords
        )


def test_a_chain_of_references_is_refused_before_it_can_overflow_the_stack(model):
    def chain(length):
        links = {
            f"a{index}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/a{index + 1}"}}}
            for index in range(length)
        }
        return {"$ref": "#/$defs/a0", "$defs": {**links, f"a{length}": {"type": "null"}}}

    grammars = Grammars(NativeModel(model).tokenizer)
    assert not grammars.of_schema(chain(200)).is_complete
    with pytest.raises(api.InputError, match="fewer definitions"):
        grammars.of_schema(chain(201))
    with pytest.raises(api.InputError, match="fewer definitions"):
        grammars.of_calls({"f": chain(2000)})


@pytest.mark.parametrize("number", ["1e999", "NaN"])
def test_a_call_whose_number_json_cannot_hold_stays_text(model, number):
    text = f'{{"name": "f", "arguments": {{"x": {number}}}}}'
    completion, _ = say(NativeModel(model).tokenizer, text, toolbox=Toolbox(PLAIN_JSON, {"f": {}}))
    assert (completion.text, completion.tool_calls) == (text, [])


def test_a_schema_names_the_extra_that_it_needs(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(api.UnavailableError, match=r"qtool\[serve\]"):
        api.generate(model, "a", json_schema={})


def test_penalties_and_a_schema_stay_exact_under_drafts(model, monkeypatch):
    fix_costs(monkeypatch)
    tokenizer = NativeModel(model).tokenizer
    runner = tiny.runner(model, own_kernels=True)
    request = Request(
        PROMPT,
        200,
        sampling=Sampling(1.0, min_p=0.01, seed=2),
        penalties=Penalties(repetition=1.5, frequency=1, presence=1),
        grammar=Grammars(tokenizer).of_schema(Owner.model_json_schema()),
        logprobs=1,
    )
    plain = Engine(runner, tokenizer).complete(request)
    drafted = Engine(runner, tokenizer, Oracle(PROMPT + plain.tokens)).complete(request)
    assert (drafted.text, drafted.logprobs) == (plain.text, plain.logprobs)
    assert 10 < drafted.accepted_tokens < drafted.drafted_tokens


@pytest.mark.parametrize("form", FORMS)
def test_calls_are_read_in_the_form_that_the_template_shows(tmp_path, form):
    tokenizer = NativeModel(tool_templates.write(tmp_path / "m", form)).tokenizer
    toolbox = Toolbox(find_call_form(tokenizer), parameters_of([WEATHER]))
    calls = FORMS[form][1]
    preamble = "" if form == "llama" else "Let me see. "
    completion, pieces = say(tokenizer, preamble + calls, toolbox=toolbox)
    assert completion.tool_calls == [ToolCall("weather", each) for each in ARGUMENTS]
    assert "".join(pieces) == completion.text == preamble

    for text in (calls[:-30], calls.replace("weather", "other"), 'A <tool or [TOOL, and {"name": "weather"}'):
        completion, _ = say(tokenizer, text, toolbox=toolbox)
        assert (completion.text, completion.tool_calls) == (text, [])


def test_an_earlier_call_reaches_a_model_whose_template_omits_it(tmp_path):
    model = api.load(tool_templates.write(tmp_path / "m", "granite"))
    call = {"function": {"name": "weather", "arguments": ARGUMENTS[1]}}
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]
    api.generate(model, messages, tools=[WEATHER], max_new_tokens=1)
    seen = model.tokenizer.decode(model.runner.cache.slots[0].tokens)
    assert "<tool_call>" + json.dumps([call["function"]], ensure_ascii=False) in seen

    messages[1]["tool_calls"] = ["weather"]
    with pytest.raises(api.InputError, match="malformed"):
        api.generate(model, messages, tools=[WEATHER])


@pytest.mark.parametrize(
    ("template", "words"),
    [(tiny.TEMPLATE, "no place for tools"), (tool_templates.template("call {{ f.name }}()"), "Mistral's")],
)
def test_tools_are_refused_where_they_would_not_work(model, template, words):
    (model / "chat_template.jinja").write_text(template)
    with pytest.raises(api.InputError, match=words):
        api.generate(model, "a", chat=True, tools=[WEATHER])


def test_the_command_prints_each_call_on_a_line(qtool, tmp_path, monkeypatch):
    folder = tool_templates.write(tmp_path / "m")
    runner = Scripted([*NativeModel(folder).tokenizer.encode(FORMS["hermes"][1]), tiny.END])
    runner.kernels = []
    monkeypatch.setattr("qtool.runtime.loading.CheckpointModel.load", lambda *_: runner)
    (tmp_path / "tools.json").write_text(json.dumps([WEATHER]))
    result = qtool("generate", folder, "--chat", "--prompt", "a", "--tools", tmp_path / "tools.json")
    assert [json.loads(line)["arguments"] for line in result.out.splitlines()] == ARGUMENTS
