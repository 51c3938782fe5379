"""A job as the block loop sees it, in a form that rank 0 can send to the other ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from qtool.checkpoint.reader import dtype_name
from qtool.models.messages import dtype_named
from qtool.quantize.memory_settings import MemorySettings
from qtool.quantize.plan import Plan
from qtool.spec.constraints import FormatConstraints


def scale_dtype(model_dtype: torch.dtype, constraints: FormatConstraints) -> torch.dtype:
    """Return the dtype in which an output will store scales, so that the methods solve on that very grid."""
    name = constraints.scale_dtype_name
    return getattr(torch, name) if name else model_dtype


@dataclass(frozen=True)
class Task:
    """All that a rank needs beside the model."""

    plan: Plan
    sequences: Sequence[list[int]]  # There are none where nothing is calibrated.
    device: torch.device
    memory_settings: MemorySettings
    operand_dtype: torch.dtype
    scale_dtype: torch.dtype
    strict: bool
    tied: bool  # This is true if the head is the embedding, and so is not quantized again.
    journal: tuple[Path, str] | None  # These are the journal's state folder and its key.

    def encode(self) -> dict[str, Any]:
        """Return the task as JSON data."""
        return {
            "plan": TypeAdapter(Plan).dump_python(self.plan, mode="json"),
            "sequences": self.sequences,
            "device": str(self.device),
            "memory_settings": asdict(self.memory_settings),
            "operand_dtype": dtype_name(self.operand_dtype),
            "scale_dtype": dtype_name(self.scale_dtype),
            "strict": self.strict,
            "tied": self.tied,
            "journal": [str(part) for part in self.journal] if self.journal else None,
        }

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> "Task":
        journal = None
        if data["journal"]:
            state_folder, key = data["journal"]
            journal = (Path(state_folder), key)
        return cls(
            plan=TypeAdapter(Plan).validate_python(data["plan"]),
            sequences=data["sequences"],
            device=torch.device(data["device"]),
            memory_settings=MemorySettings(**data["memory_settings"]),
            operand_dtype=dtype_named(data["operand_dtype"]),
            scale_dtype=dtype_named(data["scale_dtype"]),
            strict=data["strict"],
            tied=data["tied"],
            journal=journal,
        )
