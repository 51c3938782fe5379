"""The short names that can stand for a spec, beside presets: spec keys, methods, and other tools' names."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

from qtool.spec.keys import ALIASES, AUTO, KEYS, KV_CACHE

Q4_0 = "q4-0"
_LINEAR = "linear:"
_K_QUANT_BLOCK = 256

_BORROWED: dict[str, dict[str, Any]] = {
    "awq": {"linear:int4-awq": {}},
    # These are llm-compressor's.
    "w4a16": {"linear:int4-gptq": {}},
    "w8a8": {"linear:int8-sq": {}},
    "w8a16": {"linear:int8": {}},
    "fp8-dynamic": {"linear:fp8": {}},
    # These are llama.cpp's. `q4_0_spec` refines the first, once the model is known.
    Q4_0: {
        "linear:int4-gptq": {"groupsize": 32},
        "embedding": {"bitwidth": 4, "groupsize": 32},
    },
    "q8-0": {
        "linear:int8": {"groupsize": 32},
        "embedding": {"bitwidth": 8, "groupsize": 32},
    },
}

_UNBUILT = {
    **dict.fromkeys(("nvfp4", "nvfp4a16", "mxfp4"), "w4a16"),
    "fp8-block": "fp8-dynamic",
    **dict.fromkeys(("q2-k", "q3-k", "q3-k-s", "q3-k-m", "q4-k", "q4-k-s", "q4-k-m"), "q4_0"),
    **dict.fromkeys(("iq4-nl", "iq4-xs"), "q4_0"),
    **dict.fromkeys(("q5-k", "q5-k-m", "q6-k"), "q8_0"),
}
"""Names whose number formats qtool does not have yet, each with the nearest name that it has."""


def normalized(name: str) -> str:
    """Return a name in its standard spelling: lower case, with hyphens, and without `linear:`."""
    return name.strip().lower().replace("_", "-").removeprefix(_LINEAR)


def named_specs() -> dict[str, dict[str, Any]]:
    """Return the spec that each normalized name stands for. `auto` has none, since it needs a budget."""
    keys = {key: key for key in (*KEYS, KV_CACHE)} | ALIASES
    return {normalized(name): {key: {}} for name, key in keys.items()} | _BORROWED


def q4_0_spec(width: int, tied: bool) -> dict[str, Any]:
    """Return the best spec whose tensors are no larger than those of llama.cpp's Q4_0 file of this model.

    llama.cpp's head, or tied embedding, is Q6_K where the width is a multiple of 256, and otherwise Q8_0.
    qtool has no Q6_K, so it can afford eight bits only in the second case.
    """
    spec = _BORROWED[Q4_0]
    if width % _K_QUANT_BLOCK:
        return spec | {"embedding" if tied else "head": {"bitwidth": 8, "groupsize": 32}}
    if tied:
        return spec
    return spec | {"linear:int4-gptq": {"groupsize": 32, "node_type": "*"}}


def is_auto(name: str) -> bool:
    return normalized(name) == normalized(AUTO)


def unbuilt_alternative(name: str) -> str | None:
    """Return the nearest name that works, if this name is known but its number format is not built."""
    return _UNBUILT.get(normalized(name))


def _is_near(word: str, known: str) -> bool:
    return difflib.SequenceMatcher(None, word, known).ratio() >= 0.7


def _keeps_meaning(typed: str, known: str) -> bool:
    """Return whether `known` has the numbers of `typed`, and a near spelling of each of its words."""
    numbers = re.findall(r"\d+", typed)
    if numbers and numbers != re.findall(r"\d+", known):
        return False
    letters = re.sub(r"[^a-z]", "", known)
    words = re.findall(r"[a-z]+", known)
    return all(
        word in letters or any(_is_near(word, each) for each in words)
        for word in re.findall(r"[a-z]+", typed)
    )


def safe_suggestion(typed: str, valid: Iterable[str]) -> str:
    """Return a sentence that offers the name that was misspelled, with a leading space, or else nothing.

    The nearest name is often a worse model, as `int4` is for `int4-gptk` or `int5`. So a name is offered only
    if it keeps the bits and every word that was typed.
    """
    typed = normalized(typed[:200])
    spellings = {normalized(name): name for name in valid}
    candidates = [known for known in spellings if _keeps_meaning(typed, known)]
    if not re.search(r"\d", typed):  # A name with bits would choose them for the user.
        candidates = [known for known in candidates if not re.search(r"\d", known)]
    nearest = difflib.get_close_matches(typed, candidates, n=1, cutoff=0.4)
    return f" Did you mean '{spellings[nearest[0]]}'?" if nearest else ""
