"""Short patterns for many modules in a compressed-tensors config.

Each loader matches a config against its own names. vLLM moves a wrapper's prefixes, renames some of a
tower's linears, and asks about `experts.0.w1` where the folder has `experts.0.gate_proj`. So a pattern
keeps only the words that all of them share.
"""

import re
from collections.abc import Collection, Iterable, Sequence

_EXPERT = re.compile(r"(?P<owner>.*\.experts)\..+")
_BLOCK = re.compile(r"(.*\.)?(?P<list>\w+)\.(?P<index>\d+)\.(\D*\.)?experts")
_ANY_PREFIX = r"(.*\.)?"
# Loaders add these words to names, or take them away.
_WRAPPERS = frozenset({"model", "language_model"})


def is_expert(module: str) -> bool:
    return _EXPERT.fullmatch(module) is not None


def with_expert_patterns(modules: Iterable[str], others: Collection[str]) -> list[str]:
    """Return these modules, with patterns in the place of the experts' linears. None matches `others`."""
    other_owners = {match["owner"] for match in map(_EXPERT.fullmatch, others) if match}
    names = []
    owners: dict[str, None] = {}
    for module in modules:
        match = _EXPERT.fullmatch(module)
        if match and match["owner"] not in other_owners:
            owners[match["owner"]] = None
        else:
            names.append(module)

    other_blocks = {match.group("list", "index") for match in map(_BLOCK.fullmatch, other_owners) if match}
    indices_by_list: dict[str, list[str]] = {}
    for owner in owners:
        block = _BLOCK.fullmatch(owner)
        if block and block.group("list", "index") not in other_blocks:
            indices_by_list.setdefault(block["list"], []).append(block["index"])
        else:
            names.append(rf"re:{re.escape(owner)}\.\d+\..*")
    for name, indices in indices_by_list.items():
        any_index = "|".join(dict.fromkeys(indices))
        names.append(rf"re:{_ANY_PREFIX}{name}\.({any_index})\.{_ANY_PREFIX}experts\.\d+\..*")
    return names


def ignore_list(ignored: Sequence[str], quantized: Collection[str], *, by_role: Collection[str]) -> list[str]:
    """Return what a config's `ignore` says for these float modules.

    Those in `by_role` are never quantized, as a tower's are not. One pattern stands for all of them that
    have a word, such as `visual`, which is in no quantized module's name.
    """
    taken = _WRAPPERS.union(*(module.split(".") for module in quantized))
    own_words: dict[str, None] = {}
    for module in by_role:
        outside_experts, _, _ = module.partition(".experts.")  # Loaders have their own words inside.
        words = [word for word in outside_experts.split(".") if word not in taken and not word.isdigit()]
        if words:
            own_words[words[0]] = None
    rest = [module for module in ignored if own_words.keys().isdisjoint(module.split("."))]
    patterns = [rf"re:{_ANY_PREFIX}{re.escape(word)}(\..*)?$" for word in own_words]
    return [*patterns, *with_expert_patterns(rest, quantized)]
