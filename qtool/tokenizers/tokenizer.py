"""The one tokenizer that calibration, generation and evaluation all use."""

import datetime
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from qtool.errors import InputError
from qtool.tokenizers.backend import Backend, any_of, fingerprint
from qtool.tokenizers.files import find_vocabulary
from qtool.tokenizers.mask import Mask
from qtool.tokenizers.settings import Settings, read_settings
from qtool.tokenizers.stream import TextStream

if TYPE_CHECKING:
    from qtool.tokenizers.chat import ChatTemplate


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # how Python passes on arguments in another encoding
        raise InputError(
            f"The text is not valid Unicode at {text[error.start]!a}. Give it as UTF-8."
        ) from None


class Tokenizer:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend = backend
        self._named = {**backend.named, **settings.named}
        self._eos_ids = settings.eos_ids
        self.options: Mapping[str, bool] = settings.options
        self.added_tokens = backend.added_tokens
        self.chat_templates: dict[str, str] = dict(settings.chat_templates)
        if settings.bare and backend.chat_template:
            self.chat_templates.setdefault("default", backend.chat_template)
        self.chat_template = self.chat_templates.get("default")
        self._compiled: dict[str, ChatTemplate] = {}
        self.added, self.controls = backend.added, backend.controls
        self.vocab_size: int = backend.size
        self.has_chat_template: bool = self.chat_template is not None

        # What the model puts before every text: BOS, or nothing.
        first = backend.encode("", True)[:1]
        self.prefix: list[int] = first if backend.encode("a", True)[:1] == first else []
        candidates = (self.named_id("bos_token"), *self.prefix, settings.bos_id)
        self.bos_id: int | None = next((i for i in candidates if i is not None), None)

    def named_id(self, key: str) -> int | None:
        return self._backend.controls.get(self._named.get(key, ""))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary file's id-to-token table."""
        return fingerprint(self._backend.table())

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The ids that end a generation, here and in every output: those that transformers would use.

        Only for a model whose configs name none, such as Meta's, are they inferred from the tokenizer.
        """
        return frozenset(self._eos_ids) or self.chat_stop_ids

    @cached_property
    def chat_stop_ids(self) -> frozenset[int]:
        """The ids that end an answer in a chat: the stop tokens, EOS, and the template's end of a turn."""
        ids = {*self._eos_ids, *self._backend.stop_ids, self.named_id("eos_token"), self._end_of_turn()}
        return frozenset(i for i in ids if i is not None)

    @property
    def ordered_stop_ids(self) -> list[int]:
        """The stop ids with the tokenizer's EOS first, since some programs read only the first."""
        ids = self._eos_ids or sorted(self.stop_ids, reverse=True)
        return sorted(ids, key=lambda i: i != self.named_id("eos_token"))

    @property
    def appends_eos(self) -> bool:
        """Whether the tokenizer puts EOS after every text."""
        return self.encode("a")[-1:] == [self.named_id("eos_token")]

    def _end_of_turn(self) -> int | None:
        answer = "The assistant's answer."
        messages = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": answer}]
        try:
            _, found, tail = (
                self._template("default").render(messages, add_generation_prompt=False).rpartition(answer)
            )
        except InputError:  # plain generation needs no template
            return None
        match = any_of(self._backend.controls).match(tail.lstrip())
        return self._backend.controls[match[0]] if found and match else None

    def _template(self, name: str) -> "ChatTemplate":
        if not self.chat_templates:
            raise InputError(
                "The model has no chat template, so it is probably a base model. "
                "Drop --chat, or use its instruction-tuned version."
            )
        if name not in self.chat_templates:
            raise InputError(
                f"The model has chat templates named {', '.join(self.chat_templates)}, but no default one. "
                "Copy the one to use to chat_template.jinja in the model's folder."
            )
        if name not in self._compiled:
            from qtool.tokenizers.chat import ChatTemplate

            self._compiled[name] = ChatTemplate(self.chat_templates[name], self._named)
        return self._compiled[name]

    def render_chat(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """Return the text of a prompt, as an app without qtool would write it."""
        return self._template("default").render(messages, add_generation_prompt=True)

    def encode(self, text: str, bos: bool = True) -> list[int]:
        """The ids of a text. `bos` adds those that the model puts around one, but never a second BOS."""
        _require_unicode(text)
        ids = self._backend.encode(text, bos)
        return ids[1:] if bos and self.prefix and ids[:2] == self.prefix * 2 else ids

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        *,
        today: datetime.date | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Return the ids of a conversation, as transformers' `apply_chat_template` does.

        The template sees each message whole, with its tool calls, content parts and reasoning. With `tools`,
        the template named `tool_use` is used if the model has one. `variables` are the template's other
        inputs, such as `documents` or `enable_thinking`. `today` fixes the date that some templates write.
        """
        if not messages or not all(
            isinstance(message, Mapping) and "role" in message for message in messages
        ):
            raise InputError("The conversation is empty or malformed. Give each message a role and content.")
        inputs = dict(variables or {})
        if tools is not None:
            inputs["tools"] = tools
        uses_tools = inputs.get("tools") is not None and "tool_use" in self.chat_templates
        mask = Mask(self._backend.controls)
        text = self._template("tool_use" if uses_tools else "default").render(
            mask.hide(messages),
            add_generation_prompt=add_generation_prompt,
            today=today,
            variables=mask.hide(inputs),
        )
        _require_unicode(text)
        ids = (
            self._backend.encode_parts(mask.split(text)) if mask.hidden else self._backend.encode(text, False)
        )
        return ids[1:] if ids[:2] == [self.bos_id] * 2 else ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, without control tokens."""
        stream = self.stream()
        return "".join(map(stream.push, ids)) + stream.flush()

    def stream(self, context: Sequence[int] = ()) -> TextStream:
        """A decoder for the tokens that follow `context`, one at a time."""
        return TextStream(self._backend, context)


def load(files: Mapping[str, bytes]) -> Tokenizer:
    """The tokenizer in the files that `read_files` gave. Only the library that it needs is imported."""
    name, kind = find_vocabulary(files)
    settings = read_settings(files)
    if kind == "json":
        from qtool.tokenizers.tokenizer_json import JsonBackend

        return Tokenizer(JsonBackend(name, files[name], settings), settings)
    if kind == "sentencepiece":
        from qtool.tokenizers.sentencepiece_model import SentencePieceBackend

        return Tokenizer(SentencePieceBackend(name, files[name], settings), settings)
    from qtool.tokenizers.tiktoken_ranks import TiktokenBackend

    return Tokenizer(TiktokenBackend(name, files[name], settings), settings)
