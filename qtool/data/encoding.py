"""Encoding documents as sequences of token ids, in memory that does not grow with a text."""

import datetime
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from qtool.data.documents import CompletedPrompt, Conversation, Document, RunningText, Tokens
from qtool.errors import InputError
from qtool.tokenizers import Tokenizer

_TODAY = datetime.date(2025, 1, 1)  # Some chat templates write the date, which must not change the result.
_CHUNK = 1 << 15  # Tokenizers hold over a hundred bytes for each character that they are given at once.
_CONTEXT = 256  # This many characters on either side of a cut may bear on the tokens beside it.
_WORD_END = re.compile(r"(?<=\w)\s")
_CUTS_TRIED = 32
_USUAL_ROLES = {"system", "user", "assistant", "tool"}


def sequences(document: Document, tokenizer: Tokenizer, length: int) -> Iterator[list[int]]:
    """Yield a document in pieces of up to `length` ids that do not overlap.

    If the model uses a BOS, each piece starts with exactly one, also where the text brings its own. Given
    ids stay as they are, and a conversation has a BOS only if its template writes one.
    """
    ids, prefix = _encode(document, tokenizer)
    room = max(1, length - len(prefix))
    for first in ids:
        if first in prefix:  # The text brings its own BOS, which the prefix replaces.
            continue
        piece = [*prefix, first, *islice(ids, room - 1)]
        yield piece[-length:]  # At a length of one, there is no room for the BOS.


def _encode(document: Document, tokenizer: Tokenizer) -> tuple[Iterator[int], list[int]]:
    """Return a document's ids, and what goes before each piece of them."""
    match document:
        case Tokens():
            _check_vocabulary(document, tokenizer)
            return iter(document.ids), []
        case Conversation() if tokenizer.has_chat_template:
            ids = _chat_ids(document, tokenizer)
            _check_roles(document, ids, tokenizer)
            prefix = tokenizer.prefix if ids[: len(tokenizer.prefix)] == tokenizer.prefix else []
            return iter(ids), prefix
        case Conversation(plain=str(text)) | CompletedPrompt(text=text):
            return _with_eos(_text_ids([text], tokenizer), tokenizer), tokenizer.prefix
        case Conversation():
            text = "\n\n".join(message["content"] for message in document.messages)
            return _text_ids([text], tokenizer), tokenizer.prefix
        case RunningText():
            return _text_ids(document.fragments, tokenizer), tokenizer.prefix
        case _:
            assert isinstance(document, str)
            return _text_ids([document], tokenizer), tokenizer.prefix


def _check_vocabulary(tokens: Tokens, tokenizer: Tokenizer) -> None:
    highest = max(tokens.ids)
    if highest >= tokenizer.vocab_size:
        raise InputError(
            f"{tokens.place} has the id {highest}, but the tokenizer has {tokenizer.vocab_size} "
            "tokens. Make the ids with this model's tokenizer."
        )


def _chat_ids(conversation: Conversation, tokenizer: Tokenizer) -> list[int]:
    try:
        return tokenizer.encode_chat(
            conversation.messages,
            add_generation_prompt=conversation.awaits_answer,
            today=_TODAY,
            tools=conversation.tools,
            variables=conversation.variables,
        )
    except InputError as error:
        raise InputError(f"{conversation.place}: {error}") from None


def _check_roles(conversation: Conversation, ids: list[int], tokenizer: Tokenizer) -> None:
    """Refuse a role whose text changes no id. Many templates silently leave out a role they do not know."""
    messages = conversation.messages
    roles = {message["role"] for message in messages if message["content"]}
    for role in sorted(roles - _USUAL_ROLES):
        emptied = [message | {"content": ""} if message["role"] == role else message for message in messages]
        if _chat_ids(replace(conversation, messages=emptied), tokenizer) == ids:
            raise InputError(
                f"{conversation.place} has the role {role!r:.40}, which the model's chat template leaves "
                "out. Rename it to system, user, assistant or tool."
            )


def _with_eos(ids: Iterable[int], tokenizer: Tokenizer) -> Iterator[int]:
    """Yield the ids, and then EOS unless they end in it."""
    last = None
    for last in ids:
        yield last
    eos = tokenizer.named_id("eos_token")
    if eos is not None and last != eos:
        yield eos


def _text_ids(fragments: Iterable[str], tokenizer: Tokenizer) -> Iterator[int]:
    """Yield the ids that the whole text would have, though it is encoded a chunk at a time.

    Each chunk is encoded after the end of the one before, whose ids are then dropped. That keeps out what a
    tokenizer does only at the start of a text, such as SentencePiece's leading space.
    """
    context = ""
    pending = ""
    wanted = _CHUNK
    for piece in chain.from_iterable(map(_slices, fragments)):
        pending += piece
        if len(pending) < wanted:
            continue
        cut = _safe_cut(pending, tokenizer)
        if cut is None:
            wanted += _CHUNK
            continue
        yield from _ids_after(context, pending[:cut], tokenizer)
        context = pending[cut - _CONTEXT : cut]
        pending = pending[cut:]
        wanted = _CHUNK
    yield from _ids_after(context, pending, tokenizer)


def _slices(text: str) -> Iterator[str]:
    return (text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK))


def _ids_after(context: str, text: str, tokenizer: Tokenizer) -> list[int]:
    dropped = len(tokenizer.encode(context, special_tokens=False)) if context else 0
    return tokenizer.encode(context + text, special_tokens=False)[dropped:]


def _safe_cut(text: str, tokenizer: Tokenizer) -> int | None:
    """Return a place near the end where the ids before it do not depend on what follows.

    The ends of words are tried first. Some scripts have none, so any other place is tried next.
    """
    last = len(text) - _CONTEXT
    first = max(last - _CHUNK // 2, _CONTEXT)
    word_ends = [found.start() for found in _WORD_END.finditer(text, first, last)]
    other_places = range(last, last - _CUTS_TRIED, -1)
    for cut in chain(reversed(word_ends[-_CUTS_TRIED:]), other_places):
        before = tokenizer.encode(text[cut - _CONTEXT : cut], special_tokens=False)
        around = tokenizer.encode(text[cut - _CONTEXT : cut + _CONTEXT], special_tokens=False)
        if around[: len(before)] == before:
            return cut
    return None
