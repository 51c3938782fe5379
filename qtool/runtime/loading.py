"""Opening a checkpoint or an artifact behind one interface, and loading it as a runner."""

from functools import cached_property
from pathlib import Path

from qtool import tokenizers
from qtool.distributed.launch import check_devices
from qtool.errors import InputError, option
from qtool.formats import artifact
from qtool.kernels import reference
from qtool.models.decoder import Decoder, backend_for
from qtool.models.mtp import MtpWeights, NoMtpError
from qtool.models.native import NativeModel, split_constraints
from qtool.models.opening import open_for_running
from qtool.models.placement import choose_device, choose_dtype
from qtool.runtime.runners.aoti import CompiledRunner
from qtool.runtime.runners.base import EagerRunner, Runner
from qtool.runtime.runners.cuda_graph import GraphRunner
from qtool.runtime.runners.executorch import PteRunner
from qtool.runtime.runners.mtp import CompiledMtpRunner, EagerMtpRunner, MtpRunner
from qtool.runtime.runners.tensor_parallel import ParallelRunner
from qtool.spec import parse_device, parse_dtype
from qtool.spec.constraints import ANY
from qtool.system.progress import Progress, silent

USUAL_LENGTH = 8192  # A cache has this length where the text is not known in advance.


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
        trust_remote_code: bool = False,
    ) -> None:
        self.device = choose_device(device)
        self.pretrained = open_for_running(
            path,
            dtype=choose_dtype(dtype, self.device),
            tokenizer=tokenizer,
            params=params,
            adapter=adapter,
            trust_remote_code=trust_remote_code,
        )
        self.max_positions = self.pretrained.outline.max_positions
        self.usual_length = USUAL_LENGTH
        self.manifest = self.pretrained.checkpoint.manifest
        stored_ranks = self.pretrained.checkpoint.ranks
        self.ranks = ranks or stored_ranks
        if stored_ranks not in (1, self.ranks):
            raise InputError(
                f"{path} is split for {stored_ranks} ranks, not {ranks}. "
                f"Leave out {option('tensor_parallel')}."
            )
        if stored_ranks != self.ranks:
            self.pretrained.check_within(split_constraints(ANY, self.pretrained, self.ranks))

    @property
    def tokenizer(self) -> tokenizers.Tokenizer:
        return self.pretrained.tokenizer

    def load(self, length: int, progress: Progress = silent, slots: int = 1) -> Runner:
        """Read the weights, with a cache for `length` tokens or as many as the model allows.

        It has that room in each of its `slots`, but transformers' modules get only one.
        """
        capacity = min(length, self.max_positions)
        model = self.pretrained
        if not isinstance(model, NativeModel):
            return self._load_on_transformers(capacity, progress)
        if self.ranks > 1:
            check_devices(self.ranks, self.device, option("tensor_parallel"))
            return ParallelRunner(
                model, device=self.device, capacity=capacity, ranks=self.ranks, slots=slots, progress=progress
            )
        has_graphs = self.device.type == "cuda"
        backend = backend_for(model, self.device, self_contained=has_graphs)
        decoder = Decoder(model, backend, capacity, fuse_branches=True, progress=progress)
        if has_graphs and backend.ops is not reference:
            return GraphRunner(decoder, slots)
        return EagerRunner(decoder, slots)

    def check_mtp(self) -> None:
        """Refuse a model whose MTP head is absent or cannot run."""
        if self.ranks > 1:
            raise NoMtpError("qtool runs no MTP head on a model that is split among ranks")
        MtpWeights(self.pretrained)

    def load_mtp(self, target: Runner, *, quantized: bool) -> MtpRunner:
        """`target` runs this model, and has perhaps `quantized` it."""
        assert isinstance(target, EagerRunner)
        weights = MtpWeights(self.pretrained)
        return EagerMtpRunner(target, weights, quantized=quantized or bool(self.pretrained.schemes))

    def _load_on_transformers(self, capacity: int, progress: Progress) -> Runner:
        # These import transformers, which is an extra.
        from qtool.models.transformers.model import TransformersModel
        from qtool.runtime.runners.transformers import TransformersRunner

        assert isinstance(self.pretrained, TransformersModel)
        return TransformersRunner(self.pretrained, device=self.device, capacity=capacity, progress=progress)


class ArtifactModel:
    def __init__(self, found: artifact.Artifact, tokenizer: Path | None, device: str | None = None) -> None:
        self.artifact = found
        self._tokenizer_path = tokenizer
        self._device = device
        self.manifest = found.manifest
        self.max_positions = found.facts.max_seq_length
        self.usual_length = self.max_positions

    @cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.load(tokenizers.replace_files(self.artifact.files, self._tokenizer_path))

    def load(self, length: int, progress: Progress = silent, slots: int = 1) -> Runner:
        """An artifact holds one sequence, however many `slots` are wanted."""
        artifact.check_whole(self.artifact)
        length = min(length, self.max_positions)
        if self.artifact.format == "pte":
            return PteRunner(self.artifact, length)
        return CompiledRunner(self.artifact, length, self._device)

    def check_mtp(self) -> None:
        if not self.artifact.facts.mtp:
            raise NoMtpError(
                f"{self.artifact.path} holds no MTP head. Only a CPU's .so or .pt2 does, "
                "if it was exported from a checkpoint that has one"
            )

    def load_mtp(self, target: Runner, *, quantized: bool) -> MtpRunner:
        assert isinstance(target, CompiledRunner)
        return CompiledMtpRunner(target)


OpenedModel = CheckpointModel | ArtifactModel


def open_model(
    path: Path,
    device: str | None = None,
    dtype: str | None = None,
    tokenizer: Path | None = None,
    params: Path | None = None,
    adapter: Path | None = None,
    ranks: int | None = None,
    trust_remote_code: bool = False,
) -> OpenedModel:
    """Open a checkpoint or an artifact. No weight is read and no code is loaded until `load`."""
    found = artifact.read(path)
    if found is None:
        return CheckpointModel(
            path,
            device=device,
            dtype=dtype,
            tokenizer=tokenizer,
            params=params,
            adapter=adapter,
            ranks=ranks,
            trust_remote_code=trust_remote_code,
        )
    if ranks and ranks > 1:
        raise InputError(
            f"{path} is compiled for one device. Give {option('tensor_parallel')} its checkpoint."
        )
    if adapter:
        raise InputError(
            f"{path} is compiled already. Export its float model again with {option('adapter')}."
        )
    device = _artifact_device(path, found, device)
    _check_artifact_dtype(path, found, dtype)
    return ArtifactModel(found, tokenizer, device)


def _artifact_device(path: Path, found: artifact.Artifact, asked: str | None) -> str | None:
    """Return the device that the user asked for, or None if the choice is left to the artifact."""
    # The user says "fast", for a device or a dtype, to leave the choice to qtool.
    device = "fast" if asked is None else parse_device(asked)
    if device == "fast":
        return None
    kind, _, _ = device.partition(":")
    if kind != found.device:
        target = "the CPU" if found.device == "cpu" else "an NVIDIA GPU"
        raise InputError(
            f"{path} was built for {target}. Leave out {option('device')}, or run the checkpoint instead."
        )
    return device


def _check_artifact_dtype(path: Path, found: artifact.Artifact, asked: str | None) -> None:
    dtype = "fast" if asked is None else parse_dtype(asked)
    if dtype not in ("fast", found.manifest.dtype):
        raise InputError(
            f"{path} was built in {found.manifest.dtype}. Leave out {option('dtype')}, or export it again."
        )
