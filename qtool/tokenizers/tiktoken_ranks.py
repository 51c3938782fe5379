"""Llama 3's tiktoken ranks. The file holds neither the split pattern nor the special tokens."""

import base64
import re
from collections.abc import Mapping
from itertools import pairwise

import tiktoken

from qtool.errors import InputError, option
from qtool.tokenizers.added import AddedTokenBackend
from qtool.tokenizers.files import remedy
from qtool.tokenizers.settings import AddedToken, TokenizerSettings

_RANKS = 128_000  # Llama 3 has this many ordinary tokens, and its control tokens follow them.
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# These are Llama 3.1's names. Llama 3.0 has the same ids for all that it uses, and reserves the others.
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
    *(f"reserved_special_token_{number}" for number in range(3, 248)),
)
_STOP_TOKENS = ("end_of_text", "eom_id", "eot_id")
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
    """Return each token's rank, which is both its id and its priority in merging."""
    try:
        rows = (line.split() for line in data.splitlines() if line)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in rows}
    except ValueError:
        ranks = {}
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks:
        raise InputError(f"{name} is a truncated or damaged tiktoken file. {remedy()}")
    if len(ranks) != _RANKS or any(bytes([byte]) not in ranks for byte in range(256)):
        raise InputError(
            f"{name} holds {len(ranks):,} tiktoken ranks, but not Llama 3's {_RANKS:,}: it is truncated, "
            "or another model's, whose split pattern is unknown. "
            f"Download it again, or name the model's tokenizer.json with {option('tokenizer_path')}."
        )
    return ranks


class TiktokenBackend(AddedTokenBackend):
    stop_ids = frozenset(_RANKS + _SPECIAL.index(name) for name in _STOP_TOKENS)
    chat_template: str | None = _CHAT

    def __init__(self, file_name: str, data: bytes, settings: TokenizerSettings) -> None:
        ranks = read_ranks(file_name, data)
        self._encoding = tiktoken.Encoding(
            file_name, pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={}
        )
        own_tokens = {
            token_id: AddedToken(f"<|{name}|>", token_id) for token_id, name in enumerate(_SPECIAL, _RANKS)
        }
        self._vocabulary = {rank: token for token, rank in ranks.items()}
        self._vocabulary |= {token_id: token.content.encode() for token_id, token in own_tokens.items()}
        super().__init__(file_name, own_tokens=own_tokens, named=_NAMED, settings=settings)

    def _encode_plain(self, text: str, *, starts_text: bool) -> list[int]:
        cuts = [0]
        for run in re.finditer(r"\s{2,}", text):
            cuts += range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN)
        cuts.append(len(text))
        ids = []
        for start, end in pairwise(cuts):
            ids += self._encoding.encode_ordinary(text[start:end])
        return ids

    def token_bytes(self, token_id: int, *, starts_text: bool) -> bytes | None:
        added = self.added_tokens.get(token_id)
        if added:
            return None if added.special else added.content.encode()
        return self._vocabulary.get(token_id)

    def vocabulary(self) -> Mapping[int, bytes]:
        return self._vocabulary
