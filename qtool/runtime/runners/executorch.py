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

from qtool.errors import UnavailableError, missing_extra, option
from qtool.formats.artifact import Artifact, damaged
from qtool.runtime.runners.aoti import release
from qtool.runtime.runners.base import ArtifactRunner
from qtool.system.programs import redirected

log = logging.getLogger(__name__)


@contextmanager
def quiet() -> Iterator[None]:
    """Silence ExecuTorch's routine logging, and keep it from giving the root logger a handler of its own."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    disabled_before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled_before)
        logging.root.removeHandler(placeholder)


def version() -> str:
    try:
        return importlib.metadata.version("executorch")
    except importlib.metadata.PackageNotFoundError:
        raise missing_extra("A .pte", "executorch", "executorch") from None


@functools.cache
def runtime() -> Any:
    """Return ExecuTorch's runtime, with its attention op registered."""
    installed = version()
    try:
        with quiet():
            import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401
            from executorch.runtime import Runtime
    except (ImportError, OSError) as error:
        raise UnavailableError(
            f"executorch {installed} does not load beside torch {torch.__version__} ({error}). "
            "Each executorch is built for one torch, so install the pair that qtool is tested with: "
            "pip install executorch==1.4.1 torch==2.13.0"
        ) from error
    _limit_threads(torch.get_num_threads())
    return Runtime.get()


def _limit_threads(count: int) -> None:
    """ExecuTorch has no stable way to size its thread pool, so a version may lack this function."""
    from executorch.extension.pybindings import portable_lib

    resize = getattr(portable_lib, "_unsafe_reset_threadpool", None)
    if resize is None:
        log.warning(
            "executorch %s chooses its own number of threads, and ignores %s.", version(), option("threads")
        )
        return
    # As the pool starts, it reports each Android system file that it cannot find.
    with Path(os.devnull).open("w") as nowhere, redirected(2, nowhere.fileno()):
        resize(count)


class PteRunner(ArtifactRunner):
    def __init__(self, artifact: Artifact, length: int) -> None:
        executorch = runtime()
        self.vocab_size = artifact.facts.vocab_size
        self.max_seq_length = length
        built_with = artifact.facts.executorch or ""
        try:
            newer = release(built_with) > release(version())
        except ValueError:
            raise damaged(artifact.path) from None
        if newer:
            raise UnavailableError(
                f"{artifact.path} was built with executorch {built_with}, and this is {version()}. "
                "Upgrade executorch, or export it again here."
            )
        self.kernels = ["xnnpack, in the .pte"]
        try:
            self._program = executorch.load_program(artifact.path)
            self._forward = self._program.load_method("forward")
            # It packs its weights at the first call, which must not count as the first token's time.
            self.forward(torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64))
        except RuntimeError as error:
            raise UnavailableError(
                f"ExecuTorch cannot load {artifact.path} ({error}). Export it again here."
            ) from error

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        return self._forward.execute((tokens, input_pos))[0]
