"""Turning a prompt and the options that shape an answer into a request for the engine."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qtool.api.options import Name, SamplingOptions
from qtool.errors import InputError, option
from qtool.system.output import user_path
from qtool.system.relaxed_json import parse_json
from qtool.system.text import read_json, read_text

if TYPE_CHECKING:
    from qtool.runtime.generation import Request
    from qtool.tokenizers import Tokenizer

log = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]]


class Prompter:
    """Making one checks the options, so a mistake in them never waits for a model."""

    def __init__(
        self,
        options: SamplingOptions,
        *,
        max_new_tokens: int,
        num_samples: int = 1,
        logprobs: int | None = None,
        tools: Name | Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        from qtool.runtime.penalties import Penalties
        from qtool.runtime.sampling import Sampling

        self.opening = [] if options["system"] is None else [{"role": "system", "content": options["system"]}]
        self.variables = options["template_args"] or {}
        self.schema = _read_schema(options["json_schema"])
        self._tools = _read_tools(tools)
        if self.schema is not None and self._tools:
            raise InputError(
                f"{option('json_schema')} would rule out every call of {option('tools')}. Give one."
            )
        self._max_new_tokens = max_new_tokens
        self._logprobs = logprobs
        self._stops = _checked_stops(options["stop"])
        self._sampling = Sampling.of(
            temperature=options["temperature"],
            top_k=options["top_k"],
            top_p=options["top_p"],
            min_p=options["min_p"],
            seed=options["seed"],
            samples=num_samples,
        )
        self._penalties = Penalties(
            repetition=1.0 if options["repetition_penalty"] is None else options["repetition_penalty"],
            presence=options["presence_penalty"] or 0.0,
            frequency=options["frequency_penalty"] or 0.0,
        )

    def check_without_template(self) -> None:
        """Refuse the options that only a chat template would read."""
        given = {"system": self.opening, "template_args": self.variables, "tools": self._tools}
        for keyword, value in given.items():
            if value:
                raise InputError(f"{option(keyword)} needs the chat template. Add {option('chat', True)}.")

    def encode(self, prompt: Prompt, tokenizer: "Tokenizer", *, chat: bool) -> list[int]:
        from qtool.runtime.tool_calls import find_call_form

        if not chat:
            return tokenizer.encode(str(prompt))
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        self.check_variables(tokenizer)
        if self._tools:
            form = find_call_form(tokenizer)
            messages = [form.with_calls_shown(message) for message in messages]
        return tokenizer.encode_chat([*self.opening, *messages], tools=self._tools, variables=self.variables)

    def check_variables(self, tokenizer: "Tokenizer") -> None:
        for name in tokenizer.check_template_variables(self.variables):
            log.warning("The chat template never reads '%s', so that argument changes nothing.", name)

    def request(self, ids: Sequence[int], tokenizer: "Tokenizer", *, chat: bool) -> "Request":
        """In a `chat`, the template's end of a turn also ends the answer."""
        from qtool.runtime.generation import Request
        from qtool.runtime.grammar import grammars_of
        from qtool.runtime.tool_calls import Toolbox, find_call_form, parameters_of

        return Request(
            prompt=ids,
            max_new_tokens=self._max_new_tokens,
            sampling=self._sampling,
            penalties=self._penalties,
            stop_ids=tokenizer.chat_stop_ids if chat else tokenizer.stop_ids,
            stops=self._stops,
            continues=not chat,
            grammar=None if self.schema is None else grammars_of(tokenizer).of_schema(self.schema),
            toolbox=Toolbox(find_call_form(tokenizer), parameters_of(self._tools)) if self._tools else None,
            logprobs=self._logprobs,
        )


def _checked_stops(stop: str | Sequence[str] | None) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(each, str) and each for each in stops):
        raise InputError(f"Each {option('stop')} must be a text that is not empty.")
    return stops


def _read_schema(schema: Name | Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if schema is None or isinstance(schema, Mapping):
        return schema
    return read_json(user_path(schema))


def _read_tools(tools: Name | Sequence[Mapping[str, Any]] | None) -> Sequence[Mapping[str, Any]] | None:
    from qtool.runtime.tool_calls import parameters_of

    if tools is None:
        return None
    listed: Any = tools
    if isinstance(tools, str | os.PathLike):
        path = user_path(tools)
        try:
            listed = parse_json(read_text(path), path)
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}. Mend the file.") from None
    if not isinstance(listed, list | tuple):
        raise InputError(f"{option('tools')} must hold a list of tools, as in OpenAI's protocol.")
    parameters_of(listed)
    return listed or None
