"""A request for a model: its name, its spec, and the options that override the spec."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from qtool.api.options import LoadOptions, Name, Spec, as_typed, paths, with_defaults
from qtool.errors import InputError, option
from qtool.formats.manifest import DEFAULT_MAX_KL
from qtool.system.progress import Progress

if TYPE_CHECKING:
    from qtool.spec import QuantSpec


@dataclass(frozen=True)
class ModelRequest:
    """Making one checks only the options and the spec, so a mistake never waits for torch or a download."""

    model: Name | None
    options: LoadOptions = field(repr=False)  # These hold the user's token.
    spec: "QuantSpec | None"
    dtype: str | None  # This is the option's value, or else the spec's.
    device: str | None  # This too is the option's value, or else the spec's.
    calibration_files: tuple[Path, ...]

    @classmethod
    def of(cls, model: Name | None, given: LoadOptions, size: int | str | None = None) -> "ModelRequest":
        """With a `size`, linear:auto chooses what the spec leaves open."""
        from qtool.spec import parse_device, parse_dtype

        options = with_defaults(LoadOptions, given)
        _check_max_kl(options["max_kl"])
        spec = _read_spec(options["quant"], size)
        dtype = spec.dtype if spec else None
        if options["dtype"] is not None:
            dtype = parse_dtype(options["dtype"])
        device = spec.device if spec else None
        if options["device"] is not None:
            device = parse_device(options["device"])
        request = cls(
            model=model,
            options=options,
            spec=spec,
            dtype=dtype,
            device=device,
            calibration_files=tuple(paths(options["calibration"])),
        )
        if request.calibration_files and not request.quantizes:
            raise InputError(
                f"{option('calibration')} has no use without a calibrated {option('quant')}. "
                "Add one, or leave it out."
            )
        return request

    @property
    def quantizes(self) -> bool:
        return self.spec is not None and self.spec.quantizes

    @property
    def has_own_kl_limit(self) -> bool:
        """Whether the user chose a limit on the KL, which must then not go unchecked."""
        return self.options["max_kl"] not in (None, DEFAULT_MAX_KL)

    @property
    def progress(self) -> Progress:
        return self.options["progress"]


def _read_spec(quant: Spec | None, size: int | str | None) -> "QuantSpec | None":
    from qtool.spec import load_spec, parse_spec

    if quant is None:
        return None if size is None else parse_spec({}, size)
    if isinstance(quant, Mapping):
        return parse_spec(dict(quant), size)
    return load_spec(as_typed(quant), size)


def _check_max_kl(max_kl: float | None) -> None:
    if max_kl is None:
        return
    if type(max_kl) not in (int, float) or not 0 <= max_kl < math.inf:
        raise InputError(f"{option('max_kl')} is {max_kl!r}. Give a number from 0 up, or none for no limit.")
