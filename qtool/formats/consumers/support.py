"""The types in which the consumers' table is written."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Support:
    """What a consumer runs of one format."""


@dataclass(frozen=True)
class Consumer:
    """A program that loads qtool's outputs."""

    name: str
    title: str
    formats: Mapping[str, Support]
