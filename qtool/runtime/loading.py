"""Anything that qtool runs, opened the same way."""

from functools import cached_property
from pathlib import Path

import torch

from qtool import tokenizers
from qtool.distributed.process_group import check_devices
from qtool.errors import InputError
from qtool.formats import artifact
from qtool.kernels import reference
from qtool.models.decoder import Decoder, backend_for
from qtool.models.layout import branch_layouts
from qtool.models.mixers import first_nonstandard
from qtool.models.placement import choose_device, choose_dtype
from qtool.models.pretrained import Pretrained
from qtool.models.tensor_parallel import split_limits
from qtool.runtime.runners.aoti import CompiledRunner
from qtool.runtime.runners.base import EagerRunner, Runner
from qtool.runtime.runners.cuda_graph import GraphRunner
from qtool.runtime.runners.executorch import PteRunner
from qtool.runtime.runners.tensor_parallel import ParallelRunner
from qtool.spec import parse_device
from qtool.spec.constraints import ANY
from qtool.system.progress import Progress, silent

USUAL_LENGTH = 8192  # of the cache, where the text is not known in advance


class CheckpointModel:
    def __init__(
        self,
        path: Path,
        device: str | None,
        dtype: str | None,
        tokenizer: Path | None,
        params: Path | None = None,
        adapter: Path | None = None,
        ranks: int | None = None,
    ) -> None:
        self.device = choose_device(device)
        self.pretrained = Pretrained(path, choose_dtype(dtype, self.device), tokenizer, params, adapter)
        self.max_seq_length = self.pretrained.config.max_positions
        self.usual_length = USUAL_LENGTH
        self.manifest, stored = self.pretrained.checkpoint.manifest, self.pretrained.checkpoint.ranks
        self.ranks = ranks or stored
        if stored not in (1, self.ranks):
            raise InputError(f"{path} is split for {stored} ranks, not {ranks}. Leave out --tensor-parallel.")
        if stored != self.ranks:
            self.pretrained.check_within(split_limits(ANY, self.pretrained.config, self.ranks))

    @property
    def tokenizer(self) -> tokenizers.Tokenizer:
        return self.pretrained.tokenizer

    def load(self, length: int, progress: Progress = silent) -> Runner:
        """Read the weights, with a cache for `length` tokens or as many as the model allows."""
        capacity = min(length, self.max_seq_length)
        if self.ranks > 1:
            check_devices(self.ranks, self.device, "--tensor-parallel")
            return ParallelRunner(
                self.pretrained, device=self.device, capacity=capacity, ranks=self.ranks, progress=progress
            )
        backend = backend_for(self.pretrained, self.device)
        decoder = Decoder(self.pretrained, backend, capacity, one_op=True, progress=progress)
        if self.device.type != "cuda" or backend.ops is reference:
            return EagerRunner(decoder)
        if unknown := first_nonstandard(branch_layouts(decoder.config)):
            outcome = "Decoding without a CUDA graph, which is slower."
            backend.fall_back(outcome, f"qtool's graphs do not support {unknown}.")
            return EagerRunner(decoder)
        return GraphRunner(decoder)


class ArtifactModel:
    def __init__(self, found: artifact.Artifact, tokenizer: Path | None, device: str | None = None) -> None:
        self.artifact, self._tokenizer_path, self._device = found, tokenizer, device
        self.manifest = found.manifest
        self.max_seq_length = self.usual_length = found.facts.max_seq_length

    @cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.load(tokenizers.replace_files(self.artifact.files, self._tokenizer_path))

    def load(self, length: int, progress: Progress = silent) -> Runner:
        artifact.check_whole(self.artifact)
        length = min(length, self.max_seq_length)
        if self.artifact.format == "pte":
            return PteRunner(self.artifact, length)
        return CompiledRunner(self.artifact, length, self._device)


Model = CheckpointModel | ArtifactModel


def open_model(
    path: Path,
    device: str | None = None,
    dtype: str | None = None,
    tokenizer: Path | None = None,
    params: Path | None = None,
    adapter: Path | None = None,
    ranks: int | None = None,
) -> Model:
    """A checkpoint, or an artifact. No weight is read and no code loaded until `load`."""
    if (found := artifact.read(path)) is None:
        return CheckpointModel(path, device, dtype, tokenizer, params, adapter, ranks)
    if ranks and ranks > 1:
        raise InputError(f"{path} is compiled for one device. Give --tensor-parallel its checkpoint.")
    if adapter:
        raise InputError(f"{path} is compiled already. Export its float model again with --adapter.")
    device = None if device is None or parse_device(device) == "fast" else parse_device(device)
    if device and device.partition(":")[0] != found.device:
        target = "the CPU" if found.device == "cpu" else "an NVIDIA GPU"
        raise InputError(f"{path} was built for {target}. Leave out --device, or run the checkpoint instead.")
    wanted, built = choose_dtype(dtype, torch.device("cpu")), found.manifest.dtype
    if wanted and f"torch.{built}" != str(wanted) and not str(dtype).startswith("fast"):
        raise InputError(f"{path} was built in {built}. Leave out --dtype, or export it again.")
    return ArtifactModel(found, tokenizer, device)
