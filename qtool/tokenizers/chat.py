"""Chat templates, rendered as transformers renders them. They come with the model, so they are sandboxed."""

import datetime
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from qtool.errors import InputError, option
from qtool.tokenizers.sandbox import Sandbox

_TRIAL_TEXT = "The text of a trial."


def _remedy() -> str:
    return f"Mend the template, or drop {option('chat')}."


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: object) -> NoReturn:
    """A template calls this to refuse a conversation."""
    raise InputError(
        f"The model's chat template refuses these messages: {str(message).rstrip('.')}. "
        f"Change them, or drop {option('chat')}."
    )


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Unlike jinja's own filter, this keeps the order of keys and does not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _as_templates_read_it(message: Mapping[str, Any]) -> dict[str, Any]:
    """As transformers does, drop the null fields, and give reasoning the names that templates use."""
    fields = {key: value for key, value in message.items() if value is not None}
    for key in ("reasoning_content", "thinking", "reasoning"):
        if key in fields:
            return {"thinking": fields[key], **fields, "reasoning_content": fields[key]}
    return fields


def _with_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a message whose text is a typed part, as a processor gives it to a template."""
    content = message.get("content")
    if not isinstance(content, str):
        return message
    return {**message, "content": [{"type": "text", "text": content}]}


class ChatTemplate:
    """A compiled template. It sees `named_tokens`, such as bos_token, as variables."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._may_read_parts = "text" in source
        self._sandbox = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self._sandbox.filters["tojson"] = _tojson
        self._sandbox.globals.update(
            named_tokens, raise_exception=_raise_exception, tools=None, documents=None
        )
        try:
            self._template = self._sandbox.load(source)
        except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError, MemoryError) as error:
            raise InputError(f"The model's chat template is not valid Jinja: {error} {_remedy()}") from None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool,
        today: datetime.date | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the conversation's text. `variables` are the template's other inputs, such as `tools`."""
        typed = self._roles_that_need_parts
        return self._render(
            [_with_parts(message) if message.get("role") in typed else message for message in messages],
            add_generation_prompt=add_generation_prompt,
            today=today,
            variables=variables,
        )

    @cached_property
    def _roles_that_need_parts(self) -> tuple[str, ...]:
        """Some vision-language models' templates read only typed parts, and drop a plain text in silence."""
        if not self._may_read_parts or not self._needs_parts("user"):
            return ()
        question = _with_parts({"role": "user", "content": "A question?"})
        roles = ["user"]
        if self._needs_parts("system", after=[question]):
            roles.append("system")
        if self._needs_parts("assistant", before=[question]):
            roles.append("assistant")
        return tuple(roles)

    def _needs_parts(
        self, role: str, *, before: Sequence[Mapping[str, Any]] = (), after: Sequence[Mapping[str, Any]] = ()
    ) -> bool:
        def shows(message: Mapping[str, Any]) -> bool:
            try:
                return _TRIAL_TEXT in self._render([*before, message, *after], add_generation_prompt=False)
            except InputError:
                return False

        plain = {"role": role, "content": _TRIAL_TEXT}
        return not shows(plain) and shows(_with_parts(plain))

    def _render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool,
        today: datetime.date | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        now = today or datetime.datetime.now()
        context = {
            **(variables or {}),
            "messages": [_as_templates_read_it(message) for message in messages],
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": lambda format: now.strftime(format),
        }
        try:
            return self._sandbox.render(self._template, context)
        except InputError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(
                f"The model's chat template failed: {str(error).rstrip('.')}. {_remedy()}"
            ) from None
