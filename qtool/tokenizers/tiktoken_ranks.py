"""Llama 3's tiktoken ranks. The file holds neither the split pattern nor the special tokens."""

import base64
import re
from collections.abc import Mapping

import tiktoken

from qtool.errors import InputError
from qtool.tokenizers.added import AddedTokens, WithAddedTokens
from qtool.tokenizers.files import REMEDY
from qtool.tokenizers.settings import AddedToken, Settings

_RANKS = 128_000
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Llama 3.1's names. Llama 3.0 has the same ids for all that it uses, and reserves the others.
_SPECIAL = (
    "begin_of_text",
    "end_of_text",
    "reserved_special_token_0",
    "reserved_special_token_1",
    "finetune_right_pad_id",
    "reserved_special_token_2",
    "start_header_id",
    "end_header_id",
    "eom_id",
    "eot_id",
    "python_tag",
    *(f"reserved_special_token_{i}" for i in range(3, 248)),
)
_NAMED = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
_CHAT = r"""
{{- '<|begin_of_text|>' }}
{%- for message in messages %}
    {{- '<|start_header_id|>' ~ message.role ~ '<|end_header_id|>\n\n' }}
    {{- message.content | trim ~ '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}
{%- endif %}"""

# tiktoken's regex engine overflows its stack on a long enough run of white space, so such runs are cut.
_LONGEST_RUN = 100_000


def read_ranks(name: str, data: bytes) -> dict[bytes, int]:
    try:
        rows = (line.split() for line in data.splitlines() if line)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in rows}
    except ValueError:
        ranks = {}
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks:
        raise InputError(f"{name} is a truncated or damaged tiktoken file. {REMEDY}")
    if len(ranks) != _RANKS or any(bytes([byte]) not in ranks for byte in range(256)):
        raise InputError(
            f"{name} holds {len(ranks):,} tiktoken ranks, but not Llama 3's {_RANKS:,}: it is truncated, "
            "or another model's, whose split pattern is unknown. "
            "Download it again, or name the model's tokenizer.json with --tokenizer-path."
        )
    return ranks


class TiktokenBackend(WithAddedTokens):
    stop_ids = frozenset({128001, 128008, 128009})
    chat_template: str | None = _CHAT

    def __init__(self, name: str, data: bytes, settings: Settings) -> None:
        ranks = read_ranks(name, data)
        self._encoding = tiktoken.Encoding(name, pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
        special = {i: f"<|{text}|>" for i, text in enumerate(_SPECIAL, _RANKS)}
        self._table = {i: token for token, i in ranks.items()} | {i: t.encode() for i, t in special.items()}
        own = [AddedToken(text, i) for i, text in special.items()]
        self._adopt(AddedTokens(name, self._table, own, settings, self._encode_plain), _NAMED, settings)

    def _encode_plain(self, text: str, opening: bool) -> list[int]:
        cuts = [0]
        for run in re.finditer(r"\s{2,}", text):
            cuts += range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN)
        chunks = (text[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True))
        return [i for chunk in chunks for i in self._encoding.encode_ordinary(chunk)]

    def token_bytes(self, token_id: int, first: bool) -> bytes | None:
        if added := self._added.by_id.get(token_id):
            return None if added.special else added.content.encode()
        return self._table.get(token_id)

    def table(self) -> Mapping[int, bytes]:
        return self._table
