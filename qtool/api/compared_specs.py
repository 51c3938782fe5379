"""The specs of a comparison. Each is really written, so that its size is that of a real output."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qtool.api.export_request import ExportRequest
from qtool.api.options import CompareOptions, ExportOptions, Name, Spec, only
from qtool.api.results import Planned, Written
from qtool.api.writing import run_request
from qtool.errors import InputError, QtoolError, option
from qtool.evaluate.comparison import Row
from qtool.formats.names import FILES
from qtool.system.output import check_output


@dataclass(frozen=True)
class ComparedSpec:
    name: str
    request: ExportRequest

    @classmethod
    def of(cls, model: Name | None, quant: Spec, *, stem: Path, options: CompareOptions) -> "ComparedSpec":
        """The output's path is `stem`, with a suffix if it is one file. This checks only words."""
        name = json.dumps(dict(quant)) if isinstance(quant, Mapping) else os.fspath(quant)
        # The comparison measures the KL itself, and gives it for a ruined model too.
        given: ExportOptions = {**only(ExportOptions, options), "max_kl": None}
        request = ExportRequest.of(
            model, quant, None, given=given, dry_run=False, prefers_checkpoint=options["format"] is None
        )
        spec = request.model_request.spec
        if spec is None or not spec.quantizes:
            raise InputError(
                f"The spec {name} quantizes nothing. Leave it out: the original has a row anyway."
            )
        if spec.llama_cpp_name and options["format"] is None:
            request = replace(request, is_checkpoint=False, options={**request.options, "format": "gguf"})
        format = request.output_format(quantized=True)
        return cls(name, replace(request, output=stem.with_suffix(f".{format}") if format in FILES else stem))

    @property
    def path(self) -> Path:
        assert self.request.output
        return self.request.output

    def without_calibration_files(self) -> "ComparedSpec":
        model_request = replace(self.request.model_request, calibration_files=())
        return replace(self, request=replace(self.request, model_request=model_request))

    def plan(self) -> Planned:
        try:
            planned = run_request(replace(self.request, dry_run=True))
        except InputError as error:
            raise InputError(f"{option('quant', self.name)}: {error}") from None
        assert isinstance(planned, Planned)
        return planned

    def write(self) -> Row:
        """Return a row with the output's path and size, or else with the reason that there is none."""
        try:
            written = run_request(self.request)
        except QtoolError as error:
            return Row(name=self.name, error=str(error))
        assert isinstance(written, Written)
        return Row(name=self.name, path=written.path, size_bytes=written.size_bytes)


def checked(specs: Sequence[ComparedSpec], inputs: Sequence[Path]) -> list[ComparedSpec]:
    """Refuse any spec that could not be written. Only calibrated specs keep the calibration files."""
    has_files = any(spec.request.model_request.calibration_files for spec in specs)
    result = []
    for spec in specs:
        plain = spec.without_calibration_files()
        planned = plain.plan()
        check_output(
            spec.path,
            folder=not spec.request.is_one_file,
            force=spec.request.options["force"],
            inputs=inputs,
            size=planned.disk_bytes,
        )
        if has_files and planned.calibration:
            spec.plan()  # This reads the files.
            result.append(spec)
        else:
            result.append(plain)
    if has_files and not any(spec.request.model_request.calibration_files for spec in result):
        raise InputError(
            f"{option('calibration')} was given, but no spec is calibrated. "
            "Add one, such as gptq, or leave it out."
        )
    return result
