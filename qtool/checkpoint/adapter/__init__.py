"""Adapters from PEFT or torchtune, merged into each tensor as it is read."""

from qtool.checkpoint.adapter.folders import BaseModel, base_of
from qtool.checkpoint.adapter.merging import Adapter

__all__ = ["Adapter", "BaseModel", "base_of"]
