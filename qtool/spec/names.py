"""The short names that can stand for a spec, beside presets: spec keys, methods, and other tools' names."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

from qtool.spec.grids import Q6_K, SUPER_BLOCK
from qtool.spec.keys import ALIASES, AUTO, KEYS, KV_CACHE

LLAMA_CPP = (
    *("q2_k", "q2_k_s", "q3_k_s", "q3_k_m", "q3_k_l", "iq4_xs", "iq4_nl", "q4_0", "q4_1", "q4_k_s", "q4_k_m"),
    *("q5_0", "q5_1", "q5_k_s", "q5_k_m", "q6_k", "q8_0"),
)
"""llama.cpp's names for its mixes of types, each of which stands for the size of such a file."""

_LINEAR = "linear:"

_BORROWED: dict[str, dict[str, Any]] = {
    "awq": {"linear:int4-awq": {}},
    # These are llm-compressor's.
    "w4a16": {"linear:int4-gptq": {}},
    "w8a8": {"linear:int8-sq": {}},
    "w8a16": {"linear:int8": {}},
    "fp8-dynamic": {"linear:fp8": {}},
    "nvfp4a16": {"linear:nvfp4": {"activations": "float"}},
    "mxfp4a16": {"linear:mxfp4": {"activations": "float"}},
    # These are llama.cpp's. The last two keep to one type in the blocks, and so fit many formats.
    **{name.replace("_", "-"): {AUTO: {"size": name}} for name in LLAMA_CPP},
    "q4-0": {
        "linear:int4-gptq": {"groupsize": 32},
        "embedding": {"bitwidth": 4, "groupsize": 32},
    },
    "q8-0": {
        "linear:int8": {"groupsize": 32},
        "embedding": {"bitwidth": 8, "groupsize": 32},
    },
}


def normalized(name: str) -> str:
    """Return a name in its standard spelling: lower case, with hyphens, and without `linear:`."""
    return name.strip().lower().replace("_", "-").removeprefix(_LINEAR)


def llama_cpp_name(name: str) -> str | None:
    """Return the member of `LLAMA_CPP` that is spelled so. With `linear:`, a name is a key's."""
    spelled = name.strip().lower().replace("-", "_")
    return spelled if spelled in LLAMA_CPP else None


def key_specs() -> dict[str, dict[str, Any]]:
    """Return the spec of each key by its normalized name. `auto` has none, since it needs a budget."""
    keys = {key: key for key in (*KEYS, KV_CACHE)} | ALIASES
    return {normalized(name): {key: {}} for name, key in keys.items()}


def named_specs() -> dict[str, dict[str, Any]]:
    """Return the spec that each normalized name stands for. Another tool's name wins over a key's."""
    return key_specs() | _BORROWED


def q4_0_spec(width: int, tied: bool, *, has_q6_k: bool) -> dict[str, Any]:
    """Return the best spec whose tensors are no larger than those of llama.cpp's Q4_0 file of this model.

    llama.cpp's head, or tied embedding, is Q6_K where the width is a multiple of 256, and otherwise Q8_0.
    A format that lacks Q6_K gets int4 in its place.
    """
    head: dict[str, Any]
    if width % SUPER_BLOCK:
        head = {"bitwidth": 8, "groupsize": 32}
    elif has_q6_k:
        head = {"grid": Q6_K, "method": "gptq"}
    else:
        head = {"bitwidth": 4, "groupsize": 32, "method": "gptq"}
    return _BORROWED["q4-0"] | {"embedding" if tied else "head": head}


def is_auto(name: str) -> bool:
    return normalized(name) == normalized(AUTO)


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
