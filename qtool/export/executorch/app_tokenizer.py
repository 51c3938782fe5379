"""The tokenizer.json that a .pte gives to apps, and its check in the library that they read it with.

That library, pytorch_tokenizers, implements a part of the format. Its NFC normalizer strips accents, it has
no Metaspace, and it decodes each token alone. It knows only the added tokens in tokenizer.json, and of a
tokenizer.model it reads special tokens as plain text. So the file is rewritten within what it does rightly.
"""

import json
import logging
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from qtool.errors import InputError, UnavailableError, cause_in, option
from qtool.formats import artifact
from qtool.models.native import NativeModel
from qtool.system.text import decode_json
from qtool.tokenizers import Tokenizer, convert
from qtool.tokenizers.files import ORIGINAL_FOLDER, find_vocabulary

log = logging.getLogger(__name__)

_TEXTS = (
    "What is the capital of France? It's Paris, isn't it?",
    "A naïve café in Zürich serves crème brûlée, ½ price.",
    "Привет, мир. 東京は晴れ。안녕 مرحبا नमस्ते 🦙",
    "In 2024, 1234567 / 89 was about 13871.5.",
    'def f(x):\n\tif x:\n        return {"a": [1, 2]}\n\n\n# Done.  ',
)
_MOST_ADDED_TOKENS = 2000
_NO_LIBRARY = 3  # The probe exits with this code if it cannot import the library.
# The library logs to stderr and can abort, so it runs in a process of its own.
_PROBE = f"""
import json, sys
try:
    from pytorch_tokenizers import CppHFTokenizer
except ImportError as error:
    print(error, file=sys.stderr)
    sys.exit({_NO_LIBRARY})
tokenizer = CppHFTokenizer()
tokenizer.load("tokenizer.json")
ids = [tokenizer.encode(text, 0, 0) for text in json.load(sys.stdin)]
with open("ids.json", "w") as stream:
    json.dump(ids, stream)
"""


def _remedy() -> str:
    return f"Name another form of this tokenizer with {option('tokenizer_path')}, or export another format."


@dataclass(frozen=True)
class _Prepared:
    files: dict[str, bytes]  # These are added to the model's own, or replace them.
    extra_size: int
    differences: list[str]  # These texts keep their words in the app, but get other ids.


_prepared: "WeakKeyDictionary[Tokenizer, _Prepared]" = WeakKeyDictionary()


def _steps(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Return a normalizer's, pre-tokenizer's or decoder's steps. `key` holds those of a sequence."""
    if not component:
        return []
    if component.get("type") == "Sequence":
        return [step for each in component[key] for step in _steps(each, key)]
    return [component]


def _set_steps(fields: dict[str, Any], field: str, key: str, steps: list[dict[str, Any]]) -> None:
    if not steps:
        fields[field] = None
    elif steps != _steps(fields.get(field), key):
        fields[field] = {"type": "Sequence", key: steps}


def _space_normalizers(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Return normalizers that do what SentencePiece or Metaspace does to spaces.

    A normalizer cannot tell the start of a text from what follows a special token. Where the model treats
    those differently, a chat model follows the second and a base model the first.
    """
    sample = "a"
    if tokenizer.has_chat_template and tokenizer.controls:
        sample = max(tokenizer.controls, key=tokenizer.controls.__getitem__) + sample
    # After other text, a stream keeps the space that a token starts with.
    stream = tokenizer.stream(tokenizer.encode("a", special_tokens=False))
    text = "".join(map(stream.push, tokenizer.encode(sample, special_tokens=False)))
    return [convert.PREPEND_BAR, convert.SPACE_TO_BAR] if text.startswith(" ") else [convert.SPACE_TO_BAR]


def _from_sentencepiece(data: bytes, tokenizer: Tokenizer) -> dict[str, Any]:
    post_processor = None
    if tokenizer.prefix:
        bos = tokenizer.added[tokenizer.prefix[0]]
        single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        post_processor = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {bos: {"id": bos, "ids": tokenizer.prefix, "tokens": [bos]}},
        }
    return {
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": _space_normalizers(tokenizer)},
        "pre_tokenizer": None,
        "post_processor": post_processor,
        "decoder": convert.PIECE_DECODER,
        "model": convert.bpe_model(data),
    }


def _rewrite(fields: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """Return tokenizer.json's fields within what the app's library does rightly."""
    fields = dict(fields)
    # Keyboards give composed characters, which NFC leaves as they are.
    normalizers = [step for step in _steps(fields.get("normalizer"), "normalizers") if step["type"] != "NFC"]
    splitters = _steps(fields.get("pre_tokenizer"), "pretokenizers")
    if [step["type"] for step in splitters] == ["Metaspace"]:
        normalizers += _space_normalizers(tokenizer)
        fields["pre_tokenizer"] = None
    _set_steps(fields, "normalizer", "normalizers", normalizers)

    # These steps take the space off a text's first word. In the app they would take it off every word.
    if any(step["type"] in ("Strip", "Metaspace") for step in _steps(fields.get("decoder"), "decoders")):
        fields["decoder"] = convert.PIECE_DECODER

    listed = {token["id"]: token["content"] for token in fields.get("added_tokens") or []}
    if listed != tokenizer.added or "added_tokens" not in fields:
        fields["added_tokens"] = [
            {"id": token_id, "content": token.content, **token.flags}
            for token_id, token in sorted(tokenizer.added_tokens.items())
        ]
    return fields


def _app_file(model: NativeModel) -> bytes:
    files = model.standard_files
    name, kind = find_vocabulary(files)
    if kind == "sentencepiece":
        rewritten = _rewrite(_from_sentencepiece(files[name], model.tokenizer), model.tokenizer)
    else:
        fields = decode_json(files[name], name)
        rewritten = _rewrite(fields, model.tokenizer)
        if rewritten == fields:
            return files[name]
    return json.dumps(rewritten, ensure_ascii=False).encode()


def _samples(tokenizer: Tokenizer) -> list[str]:
    """Return texts of the kinds that an app sends: prompts in the chat template, and each added token."""
    texts = list(_TEXTS)
    added = [text for _, text in sorted(tokenizer.added.items())]
    if tokenizer.chat_template:
        with suppress(InputError):  # A template that fails is reported when it is used.
            texts = [tokenizer.render_chat([{"role": "user", "content": text}]) for text in _TEXTS]
    return texts + added[-_MOST_ADDED_TOKENS:]


def _app_ids(data: bytes, texts: list[str]) -> list[list[int]]:
    with tempfile.TemporaryDirectory(prefix="qtool-") as folder:
        Path(folder, "tokenizer.json").write_bytes(data)
        done = subprocess.run(
            [sys.executable, "-c", _PROBE],
            input=json.dumps(texts),
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode == 0:
            return json.loads(Path(folder, "ids.json").read_text())
    if done.returncode == _NO_LIBRARY:
        raise UnavailableError(
            f"A .pte needs pytorch_tokenizers, which does not load ({cause_in(done.stderr)}). "
            "Run: pip install 'qtool[executorch]'"
        )
    logged = [line.partition("] ")[2] for line in done.stderr.splitlines() if line.startswith("E tokenizers")]
    cause = logged[0] if logged else cause_in(done.stderr)
    raise InputError(f"ExecuTorch's apps cannot use this tokenizer ({cause}). {_remedy()}")


def _prepare(model: NativeModel) -> _Prepared:
    tokenizer = model.tokenizer
    if tokenizer in _prepared:
        return _prepared[tokenizer]
    data = _app_file(model)
    texts = _samples(tokenizer)
    differences = []
    for text, found in zip(texts, _app_ids(data, texts), strict=True):
        expected = tokenizer.encode(text, special_tokens=False)
        if found == expected:
            continue
        if "".join(tokenizer.decode(found).split()) != "".join(tokenizer.decode(expected).split()):
            raise InputError(
                f"ExecuTorch's apps would read {tokenizer.decode(expected)!r} as "
                f"{tokenizer.decode(found)!r} with this tokenizer. {_remedy()}"
            )
        differences.append(text)
    files = {}
    added_bytes = 0
    own = model.tokenizer_files
    if data != own.get("tokenizer.json"):
        name = find_vocabulary(own)[0]
        files = {"tokenizer.json": data, ORIGINAL_FOLDER + name: own[name]}
        added_bytes = len(artifact.bundle(own | files)) - len(artifact.bundle(own))
    _prepared[tokenizer] = _Prepared(files, added_bytes, differences)
    return _prepared[tokenizer]


def check(model: NativeModel) -> None:
    """Refuse a tokenizer that apps cannot load, or with which they would change a prompt's words."""
    _prepare(model)


def extra_size(model: NativeModel) -> int:
    """Return how many bytes the app's tokenizer adds to the files that every artifact carries."""
    return _prepare(model).extra_size


def files_for_apps(model: NativeModel) -> dict[str, bytes]:
    """Return the files to lay over the model's own in a .pte, and warn of what still differs."""
    prepared = _prepare(model)
    if prepared.differences:
        log.warning(
            "ExecuTorch's tokenizer keeps the words of %d test texts but gives other ids than the model's "
            "own, as for %r. An app's answers may differ from qtool's.",
            len(prepared.differences),
            min(prepared.differences, key=len),
        )
    return prepared.files
