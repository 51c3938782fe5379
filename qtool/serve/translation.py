"""Turning the body of a request into the engine's requests, or refusing it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from qtool.errors import InputError, option
from qtool.runtime.conversation import CHARACTERS_PER_TOKEN
from qtool.runtime.generation import Request
from qtool.runtime.grammar import Grammar, grammars_of
from qtool.runtime.penalties import Penalties
from qtool.runtime.sampling import Sampling
from qtool.runtime.tool_calls import PLAIN_JSON, CallForm, Toolbox, find_call_form
from qtool.serve import limits
from qtool.serve.bodies import Body, ChatBody, CompletionBody, Message, NamedChoice, PastCall, Tool
from qtool.serve.errors import ApiError, bad_field
from qtool.tokenizers import Tokenizer


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise bad_field(param, str(error)) from None


class Translator:
    """One thread at a time may use it, since a chat template's sandbox has one deadline."""

    def __init__(self, tokenizer: Tokenizer, *, vocab_size: int, max_seq_length: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_seq_length = max_seq_length

    def completion(self, body: CompletionBody) -> list[Request]:
        """Return `n` requests for each prompt in turn."""
        if len(body.prompt) * body.n > limits.WAITING:
            raise bad_field("n", f"A request may ask for {limits.WAITING} answers in all. Ask for fewer.")
        grammar = self._format_grammar(body)
        requests = []
        for prompt in body.prompt:
            self._check_characters("prompt", len(prompt))
            with _blaming("prompt"):
                ids = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            self._check_prompt("prompt", ids)
            request = Request(
                prompt=ids,
                max_new_tokens=body.max_tokens,
                grammar=grammar,
                logprobs=body.logprobs,
                scores_prompt=body.echo and body.logprobs is not None,
            )
            requests += self._samples(request, body)
        return requests

    def chat(self, body: ChatBody) -> list[Request]:
        if not self._tokenizer.has_chat_template:
            raise bad_field("messages", "This model has no chat template. Use /v1/completions.")
        if body.top_logprobs and not body.logprobs:
            raise bad_field("top_logprobs", "'top_logprobs' needs 'logprobs' to be true.")
        lengths = {body.max_tokens, body.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise bad_field("max_tokens", "'max_tokens' and 'max_completion_tokens' differ. Give only one.")

        tools = [] if body.tool_choice == "none" else body.tools
        toolbox, grammar = self._calling(body, tools)
        messages = [_template_message(message) for message in body.messages]
        self._check_characters("messages", sum(len(message["content"]) for message in messages))
        with _blaming("messages"):
            if any(message.tool_calls for message in body.messages):
                messages = [self._call_form.with_calls_shown(message) for message in messages]
            ids = self._tokenizer.encode_chat(
                messages,
                tools=[_template_tool(tool) for tool in tools] or None,
                variables=self._template_variables(body),
            )
        self._check_prompt("messages", ids)
        request = Request(
            prompt=ids,
            max_new_tokens=body.max_tokens or body.max_completion_tokens or self._max_seq_length + 1,
            stop_ids=self._tokenizer.chat_stop_ids,
            continues=False,
            grammar=grammar or self._format_grammar(body),
            toolbox=toolbox,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        return self._samples(request, body)

    @cached_property
    def _call_form(self) -> CallForm:
        return find_call_form(self._tokenizer)

    def _template_variables(self, body: ChatBody) -> dict[str, Any]:
        with _blaming("chat_template_kwargs"):
            unread = self._tokenizer.check_template_variables(body.chat_template_kwargs)
        if unread:
            message = f"This model's chat template never reads '{unread[0]}'. Leave out that argument."
            raise bad_field("chat_template_kwargs", message, code="unsupported_parameter")
        return body.chat_template_kwargs

    def _samples(self, request: Request, body: Body) -> list[Request]:
        bias = {int(token): value for token, value in body.logit_bias.items()}
        self._check_ids("logit_bias", list(bias))
        if body.ignore_eos and request.grammar:
            raise bad_field("ignore_eos", "An answer that is held to a schema must end. Drop 'ignore_eos'.")
        request = replace(
            request,
            sampling=Sampling(
                temperature=body.temperature,
                top_k=max(body.top_k, 0),
                top_p=body.top_p,
                min_p=body.min_p,
                seed=body.seed,
            ),
            penalties=Penalties(
                repetition=body.repetition_penalty,
                presence=body.presence_penalty,
                frequency=body.frequency_penalty,
                bias=bias,
            ),
            stops=body.stop,
            stop_ids=frozenset() if body.ignore_eos else request.stop_ids,
        )
        return [request.sample(index) for index in range(body.n)]

    def _format_grammar(self, body: Body) -> Grammar | None:
        wanted = body.response_format
        if wanted is None:
            return None
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise bad_field(
                "response_format", "Give 'json_schema' with the type of that name, and only then."
            )
        if wanted.type == "text":
            return None
        schema = wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"}
        with _blaming("response_format"):
            return grammars_of(self._tokenizer).of_schema(schema)

    def _calling(self, body: ChatBody, tools: Sequence[Tool]) -> tuple[Toolbox | None, Grammar | None]:
        """Return how calls are read, and the grammar that forces one if the request demands it."""
        choice = body.tool_choice
        if not tools:
            if choice not in ("auto", "none"):
                raise bad_field("tool_choice", "'tool_choice' asks for a call, but there are no 'tools'.")
            return None, None
        if body.response_format and body.response_format.type != "text":
            message = "'response_format' would rule out every call. Drop it, or set 'tool_choice' to 'none'."
            raise bad_field("response_format", message)
        with _blaming("tools"):
            form = self._call_form
        parameters = {tool.function.name: tool.function.parameters for tool in tools}
        if choice == "auto":
            if any(tool.function.strict for tool in tools):
                message = (
                    "Arguments are held to their schema only in a call that is demanded. "
                    "Drop 'strict', or set 'tool_choice' to 'required' or to a function."
                )
                raise bad_field("tools", message, code="unsupported_parameter")
            return Toolbox(form, parameters), None
        if isinstance(choice, NamedChoice):
            name = choice.function.name
            if name not in parameters:
                raise bad_field("tool_choice", f"'tool_choice' names '{name}', which is not among the tools.")
            parameters = {name: parameters[name]}
        with _blaming("tools"):
            return Toolbox(PLAIN_JSON, parameters), grammars_of(self._tokenizer).of_calls(parameters)

    def _check_characters(self, param: str, count: int) -> None:
        """Encoding such a text would only take time and memory."""
        if count > CHARACTERS_PER_TOKEN * self._max_seq_length:
            raise self._too_long(param, "far more")

    def _check_prompt(self, param: str, ids: Sequence[int]) -> None:
        if not ids:
            raise bad_field(param, "The prompt is empty, and this model has no token to start from.")
        if len(ids) > self._max_seq_length:
            raise self._too_long(param, str(len(ids)))
        self._check_ids(param, ids)

    def _check_ids(self, param: str, ids: Sequence[int]) -> None:
        if not all(0 <= token < self._vocab_size for token in ids):
            raise bad_field(
                param, f"This model's token ids are 0 to {self._vocab_size - 1}. Give only those."
            )

    def _too_long(self, param: str, count: str) -> ApiError:
        message = (
            f"This model's maximum context length is {self._max_seq_length} tokens, "
            f"and the prompt has {count}. "
            f"Shorten it, or start the server with a larger {option('max_seq_length')}."
        )
        return bad_field(param, message, code="context_length_exceeded")


def _template_message(message: Message) -> Mapping[str, Any]:
    """Return a message as chat templates read one. They never see a field that is None."""
    if message.content is None and message.role != "assistant":
        raise bad_field("messages", f"A message from the role '{message.role}' needs 'content'.")
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": "\n".join(part.text for part in message.content or ()),
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": [_template_call(call) for call in message.tool_calls] or None,
        "tool_call_id": message.tool_call_id,
    }


def _template_call(call: PastCall) -> dict[str, Any]:
    """The protocol has a call's arguments as a text, and templates take them as an object."""
    try:
        arguments = json.loads(call.function.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise bad_field("messages", "The 'arguments' of an earlier tool call must spell a JSON object.")
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }


def _template_tool(tool: Tool) -> dict[str, Any]:
    return {"type": "function", "function": tool.function.model_dump(exclude={"strict"})}
