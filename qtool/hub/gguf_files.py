"""Naming one GGUF of a repository, as llama.cpp and Ollama do: OWNER/NAME:Q4_K_M, or OWNER/NAME:FILE.gguf."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from qtool.errors import InputError
from qtool.hub.extras import listed
from qtool.hub.names import HUB_ID

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_NOT_MODELS = ("mmproj", "mtp-")  # These start the name of a projector, and of layers that draft tokens.


@dataclass(frozen=True)
class GgufName:
    repo: str
    tag: str
    """The end of a file's name without ".gguf", or all of it."""

    @classmethod
    def parse(cls, model: str) -> Self | None:
        repo, _, tag = model.removeprefix("hf.co/").partition(":")
        return cls(repo, tag) if tag and HUB_ID.fullmatch(repo) else None

    def __str__(self) -> str:
        return f"{self.repo}:{self.tag}"

    def matches(self, names: Collection[str]) -> list[list[str]]:
        """Return the parts of each model that the tag may mean. The first of each opens the model."""
        models = _models(names)
        whole_names = (self.tag, _PART.sub("", self.tag))
        named = [name for name in models if name in whole_names or name.rpartition("/")[2] in whole_names]
        ending = re.compile(rf"(^|[-./]){re.escape(self.tag)}\.gguf$", re.IGNORECASE)
        by_ending = [name for name in _language_models(models) if ending.search(name)]
        return [models[name] for name in named or by_ending]

    def choose(self, names: Collection[str]) -> list[str]:
        """Return the files of the one model that the tag means, among all of a repository's."""
        found = self.matches(names)
        if len(found) > 1:
            firsts = [parts[0] for parts in found]
            raise InputError(f"{self} could be {listed(firsts)}. Name the file, as {self.repo}:{firsts[0]}.")
        if not found:
            known = listed(_language_models(_models(names))) or "no GGUF"
            raise InputError(f"{self.repo} has no GGUF called {self.tag}. It has {known}. Check the name.")
        if not is_whole(found[0]):
            raise InputError(f"{self.repo} lacks some parts of {found[0][0]}. Name another of its files.")
        return found[0]


def is_whole(parts: list[str]) -> bool:
    numbered = _PART.search(parts[0])
    return len(parts) == (int(numbered[1]) if numbered else 1)


def has_whole_model(names: Collection[str]) -> bool:
    return any(map(is_whole, _models(names).values()))


def _models(names: Collection[str]) -> dict[str, list[str]]:
    """Gather the GGUFs by the name that they would have without a part's number."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        is_inside = not any(part in ("", "..") for part in name.split("/")) and "\\" not in name
        if name.endswith(".gguf") and is_inside:
            models.setdefault(_PART.sub("", name), []).append(name)
    return models


def _language_models(names: Collection[str]) -> list[str]:
    return [name for name in names if not name.rpartition("/")[2].lower().startswith(_NOT_MODELS)]
