"""Adapters from PEFT or torchtune, merged into each tensor as it is read."""

from qtool.formats.adapter.folders import BaseModel, base_of
from qtool.formats.adapter.merging import Adapter

__all__ = ["Adapter", "BaseModel", "base_of"]
