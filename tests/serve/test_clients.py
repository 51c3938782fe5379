"""OpenAI's own client and lm-eval's API model are the judges."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from qtool import api
from qtool.models.native import NativeModel
from qtool.runtime.engine import Engine
from tests.helpers import tiny, tool_templates
from tests.helpers.scripted_runner import Scripted
from tests.helpers.serving import NAME, serving
from tests.helpers.tool_templates import ARGUMENTS, FORMS, WEATHER

# OpenAI's client calls its endpoint for completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]


def client_of(url):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=http_client)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tool_templates.write(tmp_path_factory.mktemp("served") / "tiny")


@pytest.fixture(scope="module")
def loaded(folder):
    return api.load(folder)


@pytest.fixture(scope="module")
def url(folder):
    served = api.load(folder, slots=3)
    with serving(Engine(served.runner, served.tokenizer, served.drafting().new_drafter())) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    with client_of(url) as client:
        yield client


def test_the_model_is_listed_and_no_other_is_served(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(NAME).id] == [NAME]
    with pytest.raises(openai.NotFoundError, match="only the model 'tiny'"):
        client.chat.completions.create(model="other", messages=HELLO)


def test_a_chat_gives_generates_text_whole_or_streamed(client, loaded):
    shared = {"seed": 3, "temperature": 0.9, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 1}
    extra = {"top_k": 40, "min_p": 0.2, "repetition_penalty": 1.2}
    thinking = {"enable_thinking": True}
    expected = api.generate(
        loaded,
        HELLO,
        system="Be brief.",
        max_new_tokens=15,
        num_samples=2,
        template_args=thinking,
        **shared,
        **extra,
    )
    fields = {
        "model": NAME,
        "messages": [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HELLO],
        "max_completion_tokens": 15,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 3,
        "extra_body": {**extra, "chat_template_kwargs": thinking},
        **shared,
    }
    whole = ChatCompletion.model_validate(client.chat.completions.create(**fields).to_dict())
    assert [choice.message.content for choice in whole.choices] == [each.text for each in expected.samples]
    assert [choice.finish_reason for choice in whole.choices] == ["length", "length"]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.prompt_tokens, 30)
    assert [len(each.top_logprobs) for each in whole.choices[0].logprobs.content] == [3] * 15

    chunks = list(
        client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **fields)
    )
    assert ChatCompletionChunk.model_validate(chunks[-1].to_dict()).usage == whole.usage
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert len(own) > 5 and own[0].delta.role == "assistant" and own[-1].finish_reason == "length"
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert [entry for each in own for entry in each.logprobs.content] == choice.logprobs.content


def test_completions_take_texts_or_ids_and_echo_them(client, loaded):
    prompts = ["The old man", "A sea"]
    ids = [loaded.tokenizer.encode(prompt) for prompt in prompts]
    expected = [prompt + api.generate(loaded, prompt, max_new_tokens=16).text for prompt in prompts]
    for given in (prompts, ids):
        reply = client.completions.create(model=NAME, prompt=given, temperature=0, echo=True, logprobs=1)
        assert [choice.text for choice in reply.choices] == expected
    logprobs = reply.choices[0].logprobs
    assert logprobs.token_logprobs[0] is None and len(logprobs.token_logprobs) == len(ids[0]) + 16
    assert expected[0][logprobs.text_offset[1] :].startswith(logprobs.tokens[1])
    assert reply.usage.prompt_tokens == len(ids[0]) + len(ids[1])

    stop = expected[0][25:30]
    chunks = client.completions.create(model=NAME, prompt=ids[0], temperature=0, stop=stop, stream=True)
    assert prompts[0] + "".join(chunk.choices[0].text for chunk in chunks) == expected[0].partition(stop)[0]


def test_logit_bias_and_ignore_eos(client):
    fields = {"model": NAME, "prompt": "a", "max_tokens": 4, "logit_bias": {str(tiny.END): 100}}
    ended = client.completions.create(**fields)
    assert (ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("stop", 1)
    assert client.completions.create(**fields, extra_body={"ignore_eos": True}).usage.completion_tokens == 4


def test_answers_are_the_same_alone_and_among_others(client):
    def ask(seed):
        prompt = tiny.prose()[100 * seed :][: 1 + 60 * seed]
        return client.completions.create(
            model=NAME, prompt=prompt, seed=seed, max_tokens=30, logprobs=0
        ).choices

    alone = [ask(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == alone


class Verdict(pydantic.BaseModel):
    guilty: bool
    years: int = pydantic.Field(ge=0, le=9)


def test_the_client_parses_a_held_answer_and_a_demanded_call(client):
    held = client.chat.completions.parse(model=NAME, messages=HELLO, response_format=Verdict, seed=0)
    assert isinstance(held.choices[0].message.parsed, Verdict)
    tools = [WEATHER, openai.pydantic_function_tool(Verdict)]
    for name in ("weather", "Verdict"):
        named = {"type": "function", "function": {"name": name}}
        reply = client.chat.completions.create(
            model=NAME, messages=HELLO, tools=tools, tool_choice=named, seed=0
        )
        [call] = reply.choices[0].message.tool_calls
        assert (call.function.name, reply.choices[0].finish_reason) == (name, "tool_calls")
    Verdict.model_validate_json(call.function.arguments)
    reply = client.chat.completions.create(
        model=NAME, messages=HELLO, tools=tools, tool_choice="required", seed=0
    )
    assert len(reply.choices[0].message.tool_calls) == 1
    as_object = {"type": "json_object"}
    reply = client.chat.completions.create(
        model=NAME, messages=HELLO, response_format=as_object, max_tokens=3
    )
    assert reply.choices[0].message.content.startswith("{")


@pytest.mark.parametrize("form", ["hermes", "granite"])
def test_a_round_of_tool_calls(tmp_path, form):
    tokenizer = NativeModel(tool_templates.write(tmp_path / "m", form)).tokenizer
    calls = [*tokenizer.encode(FORMS[form][1]), tiny.END]
    runner = Scripted([*calls, *calls, *calls, *tokenizer.encode("Hot."), tiny.END], height=100)
    with serving(Engine(runner, tokenizer)) as url, client_of(url) as client:
        fields = {"model": NAME, "messages": HELLO, "tools": [WEATHER]}
        whole = client.chat.completions.create(**fields).choices[0]
        with client.chat.completions.stream(**fields) as stream:
            streamed = stream.get_final_completion().choices[0]
        for choice in (whole, streamed):
            assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == ARGUMENTS
            assert choice.finish_reason == "tool_calls" and not choice.message.content
        single = client.chat.completions.create(**fields, parallel_tool_calls=False).choices[0]
        assert len(single.message.tool_calls) == 1

        result = {"role": "tool", "tool_call_id": streamed.message.tool_calls[0].id, "content": "31"}
        fields["messages"] = [*HELLO, streamed.message.model_dump(), result]
        assert client.chat.completions.create(**fields).choices[0].message.content == "Hot."
    assert '"arguments": {"city": "12", "hot": true}' in tokenizer.decode(runner.cache.slots[0].tokens)


@pytest.mark.slow
def test_lm_evals_api_model_scores_as_its_own_transformers_model_does(url, folder, loaded, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    ours = LocalCompletionsAPI(
        base_url=url + "/completions",
        model=NAME,
        tokenizer=str(folder),
        tokenizer_backend="huggingface",
        batch_size=2,
        max_length=128,
    )
    judge = HFLM(str(folder), device="cpu", dtype="float32", max_length=128)

    def both(kind, arguments):
        instances = [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]
        return [getattr(model, kind)(instances) for model in (ours, judge)]

    question = "The old man"
    likeliest = api.generate(loaded, question, max_new_tokens=1).text
    found, expected = both(
        "loglikelihood", [(question, likeliest), (question, " and the sea"), ("A", " rock")]
    )
    assert [score for score, _ in found] == pytest.approx([score for score, _ in expected], abs=0.02)
    assert [greedy for _, greedy in found] == [greedy for _, greedy in expected]
    found, expected = both("loglikelihood_rolling", [(tiny.prose()[:150],)])
    assert found == pytest.approx(expected, rel=1e-3)
    [text] = ours.generate_until(
        [Instance("generate_until", {}, (question, {"until": ["e"], "max_gen_toks": 20}), 0)]
    )
    assert text == api.generate(loaded, question, max_new_tokens=20).text.partition("e")[0]
