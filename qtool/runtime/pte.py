"""Running an ExecuTorch `.pte`, on that package's own runtime."""

import functools
import importlib.metadata
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool.errors import UnavailableError, missing_extra
from qtool.formats.artifact import Artifact, damaged
from qtool.programs import redirected
from qtool.runtime.compiled import release
from qtool.runtime.runner import Runner


@contextmanager
def quiet() -> Iterator[None]:
    """ExecuTorch logs much that is no news, and would give the root logger a handler of its own."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
        logging.root.removeHandler(placeholder)


def version() -> str:
    try:
        return importlib.metadata.version("executorch")
    except importlib.metadata.PackageNotFoundError:
        raise missing_extra("A .pte", "executorch", "executorch") from None


@functools.cache
def runtime() -> Any:
    """The bindings and the attention op. Their usual imports take seconds, to load the exporter too."""
    installed = version()
    try:
        from executorch.extension.pybindings import _portable_lib as bindings

        (library,) = Path(bindings.__file__).parents[1].glob("llm/custom_ops/*custom_ops_aot_lib.*")
        torch.ops.load_library(library)
    except (ImportError, OSError, ValueError) as error:
        raise UnavailableError(
            f"executorch {installed} does not load beside torch {torch.__version__} ({error}). "
            "Install a matching pair: pip install --upgrade executorch"
        ) from error
    # The pool's start reports each Android file that it misses.
    with Path(os.devnull).open("w") as nowhere, redirected(2, nowhere.fileno()):
        bindings._threadpool_get_thread_count()
        bindings._unsafe_reset_threadpool(torch.get_num_threads())
    return bindings


class PteRunner(Runner):
    def __init__(self, artifact: Artifact, length: int) -> None:
        bindings = runtime()
        self.vocab_size, self.max_seq_length = artifact.sizes[0], length
        try:
            facts = artifact.manifest["artifact"]
            newer = release(facts["executorch"]) > release(version())
        except (AttributeError, KeyError, TypeError, ValueError):
            raise damaged(artifact.path) from None
        if newer:
            raise UnavailableError(
                f"{artifact.path} was built with executorch {facts['executorch']}, and this is {version()}. "
                "Upgrade executorch, or export it again here."
            )
        self.kernels = ["xnnpack, in the .pte"]
        try:
            self._model = bindings._load_for_executorch(str(artifact.path))
            # It packs its weights at the first call, which must not count as the first token's time.
            self.forward(torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64))
        except RuntimeError as error:
            raise UnavailableError(
                f"ExecuTorch cannot load {artifact.path} ({error}). Export it again here."
            ) from error

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        return self._model.forward((tokens, input_pos))[0]
