"""The kinds of document that a data file holds."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Messages, with everything else that a chat template is given."""

    messages: list[Message]
    place: str = field(default="", compare=False)
    """Where its row is, for errors."""
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    awaits_answer: bool = False
    """Whether it is a prompt alone, which ends with the start of the assistant's turn."""
    plain: str | None = field(default=None, compare=False)
    """The text to use for a model that has no chat template, where the row's form defines one."""


@dataclass(frozen=True)
class CompletedPrompt:
    """A prompt and its completion as one text, which trainers end with EOS."""

    text: str


@dataclass(frozen=True)
class Tokens:
    """A sequence that is tokenized already, with its BOS if it has one."""

    ids: list[int]
    place: str


@dataclass(frozen=True)
class RunningText:
    """One text of any length, which can be read once, a fragment at a time."""

    fragments: Iterator[str]


Document = str | RunningText | Conversation | CompletedPrompt | Tokens
