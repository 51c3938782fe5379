"""Generates text with a .so that qtool exported. It needs neither torch nor qtool.

pip install tokenizers jinja2
python generate.py model.so "What is the capital of France?" --chat
"""

import argparse
import ctypes
import datetime
import json
import sys
from collections.abc import Iterator, Sequence
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

INTERFACE_VERSION = 1


class ModelError(Exception):
    pass


class Model:
    """One sequence on one copy of the weights. qtool.h describes each function that this calls."""

    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path.absolute()))
        if not hasattr(library, "qtool_create") or library.qtool_interface_version() < INTERFACE_VERSION:
            raise ModelError(f"{path} lacks this version of qtool's C interface. Export it again.")
        library.qtool_last_error.restype = ctypes.c_char_p
        library.qtool_file_name.restype = ctypes.c_char_p
        self._library = library
        self.capacity: int = library.qtool_capacity()
        self.stop_tokens = set(takewhile(lambda token: token >= 0, map(library.qtool_stop_token, count())))
        self.file_names = [name.decode() for name in takewhile(bool, map(library.qtool_file_name, count()))]
        self._handle = ctypes.c_void_p()
        self._check(library.qtool_create(None, ctypes.byref(self._handle)))

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self._library.qtool_destroy(self._handle)

    def _check(self, status: int) -> None:
        if status != 0:
            raise ModelError(self._library.qtool_last_error().decode(errors="replace"))

    def read_file(self, name: str) -> str:
        size = ctypes.c_size_t()
        self._check(self._library.qtool_file_size(name.encode(), ctypes.byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        self._check(self._library.qtool_read_file(name.encode(), buffer, size))
        return buffer.raw.decode()

    @property
    def length(self) -> int:
        return self._library.qtool_length(self._handle)

    def step(self, tokens: Sequence[int]) -> list[float]:
        """Append the tokens to the sequence, and return the logits of the next one."""
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        rows = 1
        logits = (ctypes.c_float * self._library.qtool_vocab_size())()
        room = ctypes.c_size_t(len(logits))
        self._check(self._library.qtool_step(self._handle, ids, len(ids), rows, logits, room))
        return logits[:]


def load_tokenizer(model: Model) -> Tokenizer:
    tokenizer = Tokenizer.from_str(model.read_file("tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    for check in json.loads(model.read_file("tokenizer_checks.json")):
        if tokenizer.encode(check["text"]).ids != check["ids"]:
            raise ModelError("tokenizer.json alone is not this model's tokenizer: its other files change it.")
    return tokenizer


def chat_prompt(model: Model, message: str) -> str:
    """Return the text of a conversation that has one message, as transformers would write it."""
    config: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if name in model.file_names:
            config |= json.loads(model.read_file(name))
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    if "chat_template.jinja" in model.file_names:
        template = model.read_file("chat_template.jinja")
    if not template:
        raise ModelError("The model has no chat template. Leave out --chat.")

    def raise_exception(message: str) -> NoReturn:
        raise ModelError(message)

    named_tokens = {
        key: token["content"] if isinstance(token, dict) else token
        for key, token in config.items()
        if key.endswith("_token") and isinstance(token, str | dict)
    }
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    return environment.from_string(template).render(
        messages=[{"role": "user", "content": message}],
        tools=None,
        documents=None,
        add_generation_prompt=True,
        raise_exception=raise_exception,
        strftime_now=datetime.datetime.now().strftime,
        **named_tokens,
    )


def generate(model: Model, prompt: Sequence[int]) -> Iterator[int]:
    """Yield the likeliest token each time, until one is a stop token or the context is full."""
    logits = model.step(prompt)
    while (token := logits.index(max(logits))) not in model.stop_tokens:
        yield token
        if model.length == model.capacity:
            print("\nThe context is full.", file=sys.stderr)
            return
        logits = model.step([token])


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate text with a .so that qtool exported.")
    parser.add_argument("model", type=Path)
    parser.add_argument("prompt")
    parser.add_argument("--chat", action="store_true", help="put the prompt in the model's chat template")
    parser.add_argument("--max-new-tokens", type=int, default=200)
    arguments = parser.parse_args()

    with Model(arguments.model) as model:
        tokenizer = load_tokenizer(model)
        if arguments.chat:  # The template writes any BOS itself.
            prompt = tokenizer.encode(chat_prompt(model, arguments.prompt), add_special_tokens=False).ids
        else:
            prompt = tokenizer.encode(arguments.prompt).ids
        # A token may hold only a part of a character, and its spelling may depend on the token before it.
        stream = DecodeStream(skip_special_tokens=True)
        for token in prompt:
            stream.step(tokenizer, token)
        for token in islice(generate(model, prompt), arguments.max_new_tokens):
            print(stream.step(tokenizer, token) or "", end="", flush=True)
        print()


if __name__ == "__main__":
    try:
        main()
    except (ModelError, OSError) as error:
        sys.exit(f"error: {error}")
