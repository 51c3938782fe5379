"""The verb `compare`."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, TypeVar, Unpack, cast

from qtool.api.compared_specs import ComparedSpec, checked
from qtool.api.judge import Judge
from qtool.api.loading import ModelLoader
from qtool.api.model_request import ModelRequest
from qtool.api.options import (
    CompareOptions,
    LoadOptions,
    Name,
    Names,
    Spec,
    only,
    optional_path,
    paths,
    with_defaults,
)
from qtool.api.pairing import check_same_adapter
from qtool.api.texts import TEXT_LENGTH, Windows, documents_of, windows_of
from qtool.errors import CheckError, InputError, option
from qtool.evaluate.comparison import Comparison, Row
from qtool.formats.names import COMPILED
from qtool.system.output import check_output, size_on_disk
from qtool.system.progress import warnings_logged

log = logging.getLogger(__name__)

_Item = TypeVar("_Item")


class ComparisonError(CheckError):
    """Some model could not be made or scored. `comparison` has the others' figures."""

    def __init__(self, comparison: Comparison) -> None:
        causes = [f"{row.name}: {row.error}" for row in comparison.rows if row.error]
        super().__init__(" ".join(causes), comparison.data())
        self.comparison = comparison


def compare(
    model: Name | None,
    quant: Spec | Sequence[Spec] | None = None,
    files: Names = None,
    **given: Unpack[CompareOptions],
) -> Comparison:
    """Measure the size, closeness and speed of a model under several specs, and of files made from it.

    A model that fails does not stop the others. The report is written, and then a CheckError is raised.
    """
    options = with_defaults(CompareOptions, given)
    quants: list[Spec] = _listed(quant)
    names: list[Name] = _listed(files)
    _check_options(options, has_specs=bool(quants), has_files=bool(names))
    text_files = list(dict.fromkeys(paths(options["text"])))
    report = optional_path(options["report"])
    kept = optional_path(options["keep"])
    original = ModelLoader(ModelRequest.of(model, {**only(LoadOptions, options), "calibration": None}))

    with warnings_logged() as warnings, TemporaryFile() as scratch, ExitStack() as cleanup:
        folder = kept or Path(cleanup.enter_context(TemporaryDirectory(prefix="qtool-")))
        specs = [
            ComparedSpec.of(model, each, stem=folder / f"spec-{number}", options=options)
            for number, each in enumerate(quants, 1)
        ]

        from qtool.data import split_column
        from qtool.evaluate.report import comparison_page, templates
        from qtool.models.pretrained import DEFAULT_CONTEXT

        # All of the input is checked before any weight is read.
        if original.checkpoint is None:
            raise InputError(
                f"{original.name} is compiled. Name the original model first, and then this file."
            )
        loaders = [_open_file(name, original, options) for name in names]
        length = min(loader.cache_length() for loader in [original, *loaders])
        if options["format"] in COMPILED:
            length = min(length, DEFAULT_CONTEXT)
        texts = _texts(text_files, original, options, most=length, scratch=scratch)
        inputs = [split_column(file)[0] for file in text_files]
        inputs += [path for loader in [original, *loaders] for path in loader.inputs()]
        if report:
            size = templates.PAGE_BYTES
            check_output(report, folder=False, force=options["force"], inputs=inputs, size=size)
        specs = checked(specs, inputs)

        # Quantizing comes before the original is loaded, so that the two never need memory together.
        written = [spec.write() for spec in specs]
        judge = Judge(original, texts, most_tokens=length, progress=options["progress"])
        rows = []
        for row in written:
            if row.path:
                row = judge.measured(row, ModelLoader(ModelRequest.of(row.path, _running(options))))
            rows.append(row if kept else replace(row, path=None))
        rows += [judge.measured(_file_row(loader), loader) for loader in loaders]

        comparison = Comparison(
            original=judge.measured_original(),
            rows=rows,
            texts=[str(file) for file in text_files],
            sequences=sum(map(len, texts.values())),
            tokens=sum(len(ids) - 1 for windows in texts.values() for ids in windows),
            report=report,
            warnings=warnings,
        )
        if report:
            page = comparison_page.render(comparison, [*inputs, *(spec.path for spec in specs)])
            templates.write(report, page, force=options["force"])
            log.info("Wrote %s.", report)
    if any(row.error for row in rows):
        raise ComparisonError(comparison)
    return comparison


def _listed(given: _Item | Sequence[_Item] | None) -> list[_Item]:
    if isinstance(given, str | os.PathLike | Mapping):
        return [cast(_Item, given)]
    return list(cast(Sequence[_Item], given or ()))


def _check_options(options: CompareOptions, *, has_specs: bool, has_files: bool) -> None:
    """Refuse options that would have no effect."""
    if not has_specs and not has_files:
        raise InputError(
            f"There is nothing to compare. After the original model, name files or give {option('quant')}."
        )
    for keywords, needed, is_there in (
        (("calibration", "format", "keep"), "quant", has_specs),
        (("limit", "seq_length"), "text", bool(options["text"])),
    ):
        for keyword in keywords:
            if options.get(keyword) and not is_there:
                raise InputError(f"{option(keyword)} is for {option(needed)}. Add that, or leave it out.")


def _running(options: CompareOptions) -> LoadOptions:
    """Return the options that hold for every model. The others describe only the original."""
    return {
        "dtype": options["dtype"],
        "tokenizer_path": options["tokenizer_path"],
        "device": options["device"],
        "threads": options["threads"],
        "token": options["token"],
        "trust_remote_code": options["trust_remote_code"],
        "progress": options["progress"],
    }


def _open_file(name: Name, original: ModelLoader, options: CompareOptions) -> ModelLoader:
    from qtool.evaluate.scores import check_comparable

    loader = ModelLoader(ModelRequest.of(name, _running(options)))
    try:
        check_comparable(loader.tokenizer, original.tokenizer)
    except InputError as error:
        raise InputError(f"{loader.name} cannot be compared with {original.name}. {error}") from None
    check_same_adapter(loader, original)
    return loader


def _file_row(loader: ModelLoader) -> Row:
    loader.fetch_weights()
    path = loader.source.path
    # The weights of a file may go on in other files beside it.
    files = {path, *loader.checkpoint.files()} if loader.checkpoint and not path.is_dir() else {path}
    return Row(name=loader.name, path=path, size_bytes=sum(map(size_on_disk, files)))


def _texts(
    files: Sequence[Path], original: ModelLoader, options: CompareOptions, *, most: int, scratch: IO[bytes]
) -> dict[str, Windows]:
    """Return each text's windows, of at most `most` tokens. Without files, the text is qtool's own."""
    from qtool.export.fidelity import held_out
    from qtool.runtime.loading import CheckpointModel

    if not files:
        assert isinstance(original.opened, CheckpointModel)
        return {"": [ids[:most] for ids in held_out.sequences(original.opened.pretrained) if len(ids) > 1]}
    length = options["seq_length"] or min(TEXT_LENGTH, most)
    if length > most:
        raise InputError(f"{option('seq_length')} is {length}, but a model holds {most} tokens. Lower it.")
    return {
        str(file): windows_of(
            file,
            documents_of(file),
            original.tokenizer,
            length=length,
            limit=options["limit"],
            scratch=scratch,
        )
        for file in files
    }
