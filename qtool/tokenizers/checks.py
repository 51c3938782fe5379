"""Some texts and their ids, by which a program without qtool can tell that its tokenizer is the model's.

tokenizer.json alone does not always say all: the other files may add tokens to it.
"""

import json
from contextlib import suppress

from qtool.errors import InputError
from qtool.tokenizers.tokenizer import Tokenizer

FILE = "tokenizer_checks.json"

_TEXTS = (
    "Hello, world! It's 2048, and they'LL pay $1,234.50.",
    " def f(x):\r\n\t\treturn  x**2   # naïve\n\n\n",
    "Привет, 世界。 नमस्ते 🙂",
)


def checks_file(tokenizer: Tokenizer) -> bytes:
    """Return a JSON list of objects with a `text` and its `ids`, which include any BOS and EOS."""
    every_added_token = "".join(f"a {token} b{token}" for token in tokenizer.added.values())
    checks = []
    for text in (*_TEXTS, every_added_token):
        with suppress(InputError):  # A vocabulary may lack some of these characters, and an unknown token.
            checks.append({"text": text, "ids": tokenizer.encode(text)})
    return json.dumps(checks).encode()
