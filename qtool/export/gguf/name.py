"""The model's name in a GGUF, from which llama.cpp takes a part of its tokenizing.

GGUF cannot say that a token swallows the white space beside it. Instead llama.cpp looks for words in
`general.name`, so those must come from the tokenizer, and never from what a folder happens to be called.
"""

import logging
import re

from qtool.formats.gguf.special_tokens import PHI3_KEEPS_SPACE
from qtool.tokenizers import Tokenizer

log = logging.getLogger(__name__)

_KEYWORDS = re.compile(r"(phi)-?(3)|(modern)-(bert)", re.IGNORECASE)
# With "phi3" in the name, llama.cpp crashes unless the vocabulary has all of these.
_PHI3_NEEDS = ("</s>", *PHI3_KEEPS_SPACE)
_TOKENS_SHOWN = 3


def _strips_like_phi3(tokenizer: Tokenizer) -> bool:
    has_tokens = set(_PHI3_NEEDS) <= set(tokenizer.added.values())
    return has_tokens and any(token.rstrip for token in tokenizer.added_tokens.values())


def _warn_of_other_stripping(tokenizer: Tokenizer, like_phi3: bool) -> None:
    different = [
        token.content
        for _, token in sorted(tokenizer.added_tokens.items())
        if token.lstrip or token.rstrip != (like_phi3 and token.content not in PHI3_KEEPS_SPACE)
    ]
    if different:
        shown = ", ".join(different[:_TOKENS_SHOWN])
        if len(different) > _TOKENS_SHOWN:
            shown += f" and {len(different) - _TOKENS_SHOWN} more"
        log.warning(
            "GGUF cannot say which tokens strip white space, so llama.cpp treats white space beside %s "
            "otherwise than transformers does.",
            shown,
        )


def general_name(source: str, tokenizer: Tokenizer) -> str:
    """Return `source`, with llama.cpp's keywords broken by a space, and "phi3" added where it is needed."""
    name = _KEYWORDS.sub(lambda found: " ".join(filter(None, found.groups())), source)
    like_phi3 = _strips_like_phi3(tokenizer)
    _warn_of_other_stripping(tokenizer, like_phi3)
    return f"{name} (phi3)" if like_phi3 else name
