"""A builder for each kind of artifact. `load` reads the model, and `build` compiles it and lets it go."""

import logging
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qtool.errors import InputError, UnavailableError, option
from qtool.export.aoti import compilation, cuda
from qtool.export.aoti.cpu_module import CpuModule, cpu_module
from qtool.export.aoti.launch_plan import make_launch_plan
from qtool.export.aoti.mtp_module import MtpModule
from qtool.export.executorch import app_tokenizer, rounding, signs
from qtool.export.executorch.constraints import CONSTRAINTS
from qtool.export.verify import plain_torch
from qtool.export.verify.branches import check_branches
from qtool.export.verify.logits import FLOAT_LIMIT, Expected
from qtool.export.verify.mtp import mtp_calls
from qtool.formats import artifact
from qtool.kernels import reference as reference_kernel
from qtool.kernels.cpu import build, native
from qtool.kernels.gpu import driver
from qtool.models.config import EMBEDDING, DecoderConfig
from qtool.models.decoder import Decoder, backend_for
from qtool.models.fused_cpu_decoder import FusedCpuDecoder
from qtool.models.mtp import MtpWeights, NoMtpError
from qtool.models.native import NativeModel
from qtool.models.rope import long_rope_after
from qtool.models.standard import Target, require_support
from qtool.models.structure import all_branches
from qtool.numerics.weight import QuantizedWeight, rounding_of
from qtool.runtime.runners import executorch
from qtool.runtime.runners.aoti import this_platform
from qtool.runtime.runners.base import EagerRunner
from qtool.runtime.runners.mtp import EagerMtpRunner
from qtool.spec import Scheme
from qtool.system import memory

log = logging.getLogger(__name__)


class Builder(ABC):
    facts: dict[str, Any]
    """What the manifest says of this kind of artifact."""
    expected: Expected | None = None
    """The logits that verification looks for. They are computed first, while the model is loaded."""
    follows_long_rope = False
    """Whether the artifact can change LongRoPE's factors as its sequence grows."""

    def __init__(
        self,
        model: NativeModel,
        format: artifact.Format,
        *,
        capacity: int,
        device: torch.device,
        mtp: MtpWeights | None = None,
    ) -> None:
        self.model = model
        self.mtp = mtp
        self.format = format
        self.capacity = capacity
        self.device = device
        _require_support(model.config, format)
        if not self.follows_long_rope:
            _check_fixed_rope(model.config, capacity)

    @staticmethod
    @abstractmethod
    def check(device: torch.device) -> None:
        """Raise an error, before any work is done, if this machine lacks a tool that the build needs."""

    @abstractmethod
    def load(self, *, will_verify: bool) -> None:
        """Read the model, and set `facts`. If the artifact is to be verified, set `expected` too."""

    @abstractmethod
    def build(self, files: Mapping[str, bytes], work: Path) -> Path:
        """Make an artifact that carries `files`, in the empty folder `work`, and return its path."""


class AotiBuilder(Builder):
    """Builds a `.so` or `.pt2`, which holds the same kernels that Python runs."""

    on_gpu: bool

    @abstractmethod
    def compile(self, payload: bytes, work: Path) -> Path:
        """Compile what `load` has read, and keep no reference to it."""

    def build(self, files: Mapping[str, bytes], work: Path) -> Path:
        built = self.compile(artifact.bundle(files), work)
        _release_memory(self.device)
        if self.format == "so":
            artifact.seal(built)
        return built

    def load_decoder(self, will_verify: bool) -> Decoder:
        # The decoders that judge the artifact keep LongRoPE's short factors, so the calls stay within them.
        length = long_rope_after(self.model.config, self.capacity) or self.capacity
        calls = plain_torch.probe_calls(self.model, length, long_prompt=self.on_gpu)
        plain_run = None
        if will_verify:
            # Plain torch runs first, and is dropped, so that only one copy of the weights is held at a time.
            plain_run = plain_torch.run_plain(self.model, calls, self.device, self.capacity)
        _release_memory(self.device)

        backend = backend_for(self.model, self.device, self_contained=True)
        decoder = Decoder(self.model, backend, self.capacity, fuse_branches=True)
        # Ops that fell back to plain torch are refused anywhere, and a weight that did is refused on a GPU.
        # On a CPU such a weight is allowed, and runs in an `UnfusedModule`.
        if backend.ops is reference_kernel or (self.on_gpu and reference_kernel.NAME in backend.used):
            raise UnavailableError(f"An artifact holds only qtool's own kernels. {backend.fallbacks[-1]}")
        if self.on_gpu and backend.routes_on_host:
            raise UnavailableError(
                "A GPU's artifact runs all of a block's experts in one product. "
                f"{backend.fallbacks[-1]} Run the folder itself, or export the float model."
            )
        if not isinstance(decoder.branches, FusedCpuDecoder):
            _check_fixed_rope(self.model.config, self.capacity)
            if not self.on_gpu:
                _check_runs_unfused(decoder)
        if plain_run:
            check_branches(self.model, decoder)
            column_call = plain_torch.column_call(calls)
            ring_calls = plain_torch.ring_calls(self.model, length)
            self.expected = Expected(
                calls,
                same_kernels=plain_torch.run(decoder, calls),
                plain_torch=plain_run,
                inexact=self.on_gpu,
                column=(column_call, plain_torch.run_every_row(decoder, column_call)),
                past_ring=(ring_calls, plain_torch.run(decoder, ring_calls)) if ring_calls else None,
            )
        return decoder


class CpuBuilder(AotiBuilder):
    on_gpu = False
    follows_long_rope = True

    @staticmethod
    def check(device: torch.device) -> None:
        """This compiles the CPU kernels, unless they are cached."""
        _check_compiler()
        if cause := native.load_or_reason():
            raise UnavailableError(cause)
        native.path()  # This refuses a QTOOL_CPU_PATH that the CPU cannot run.

    def load(self, *, will_verify: bool) -> None:
        decoder = self.load_decoder(will_verify)
        self.facts = {
            "cpu_paths": build.built_paths(),
            "platform": this_platform(),
            "logits_per_row": True,
            "checks_drafts": decoder.backend.is_batch_invariant,
        }
        self.module = self._with_mtp(decoder, self.mtp) if self.mtp else cpu_module(decoder)
        if original_length := long_rope_after(self.model.config, self.capacity):
            self.facts["long_rope_after"] = original_length

    def _with_mtp(self, decoder: Decoder, mtp: MtpWeights) -> CpuModule:
        try:
            head = EagerMtpRunner(EagerRunner(decoder), mtp, quantized=bool(self.model.schemes))
        except NoMtpError as error:
            log.warning("The MTP head is left out, since %s.", error.cause)
            return cpu_module(decoder)
        if not all(isinstance(part.branches, FusedCpuDecoder) for part in (decoder, head.head)):
            log.warning("The MTP head is left out, since some weight does not run on qtool's own kernels.")
            return cpu_module(decoder)
        self.facts["mtp"] = True
        if self.expected:
            self.expected = replace(self.expected, mtp=mtp_calls(head, self.expected.calls[0]))
        return MtpModule(decoder, head.head)

    def compile(self, payload: bytes, work: Path) -> Path:
        module = self.module
        del self.module
        return compilation.compile_decoder(module, self.format, payload, work)


class CudaBuilder(AotiBuilder):
    on_gpu = True

    @staticmethod
    def check(device: torch.device) -> None:
        _check_compiler()
        cuda.check_toolchain(device)

    def load(self, *, will_verify: bool) -> None:
        decoder = self.load_decoder(will_verify)
        capability = driver.capability(self.device)
        self.plan = make_launch_plan(decoder, lambda launch: launch.compile(capability))
        self.facts = {
            "cuda_arch": f"sm_{capability}",
            "kernels": self.plan.kernels,
            "fallbacks": decoder.backend.fallbacks,
            "platform": this_platform(),
            "logits_per_row": True,
            "checks_drafts": False,
        }

    def compile(self, payload: bytes, work: Path) -> Path:
        # The decoder's weights leave the GPU before the plan's arrive.
        _release_memory(self.device)
        plan = self.plan
        del self.plan
        return cuda.compile_plan(
            plan,
            vocab_size=self.model.config.vocab_size,
            device=self.device,
            format=self.format,
            payload=payload,
            work=work,
        )


class PteBuilder(Builder):
    """Builds an ExecuTorch program whose linears run on XNNPACK."""

    @staticmethod
    def check(device: torch.device) -> None:
        executorch.runtime()

    def load(self, *, will_verify: bool) -> None:
        self.model.check_within(CONSTRAINTS)
        linears = {module: scheme for module, scheme in self.model.schemes.items() if module != EMBEDDING}
        scales_moved, offset_bytes = self._check_scales(linears)
        widened = sorted({scheme.bits for scheme in self.model.schemes.values()} - {4, 8})
        if widened:
            names = " and ".join(f"int{bits}" for bits in widened)
            log.warning("A .pte holds codes in four bits or eight, so %s saves no space.", names)
        choice = rounding.choose(self.model)
        self.split = choice.split
        _release_memory(self.device)
        if choice.split:
            log.warning(
                "XNNPACK's rounding of activations would add a KL of %.2g. With the inputs of %d products "
                "split in two, it adds %.2g. Those take twice the arithmetic.",
                choice.kl_unsplit,
                len(choice.split),
                choice.kl,
            )
        self.facts = {
            "executorch": executorch.version(),
            "delegated_linears": len(linears),
            "scales_moved": scales_moved,
            "offset_bytes": offset_bytes,
            "split_inputs": sorted(choice.split),
            "rounding_kl": choice.kl,
        }
        if will_verify:
            self.expected = self._simulate(is_float=not linears)

    def _check_scales(self, linears: Mapping[str, Scheme]) -> tuple[float, int]:
        """Return the most by which bfloat16 moves any scale, as a fraction, and the bytes of any offsets."""
        moved = 0.0
        offset_bytes = 0
        for module, scheme in linears.items():
            weight = self.model.matrix(module)
            assert isinstance(weight, QuantizedWeight)
            if signs.needs_offsets(weight):
                offset_bytes += weight.scales.numel() + len(weight.scales) * torch.float32.itemsize
            if scheme.groupsize:  # A whole row's scale stays float32.
                moved = max(moved, rounding_of(weight.scales, torch.bfloat16))
        if moved:
            log.warning(
                "XNNPACK holds scales as bfloat16, which moves them by up to %.2g%%. No code changes. "
                "To solve on its own grid, export the float model with %s.",
                100 * moved,
                option("quant"),
            )
        if offset_bytes:
            log.warning(
                "XNNPACK takes no negative scale, so those groups are mirrored, and given offsets that add "
                "%.2g MB and some time. For a smaller and faster file, export the float model with %s.",
                offset_bytes / 1e6,
                option("quant"),
            )
        return moved, offset_bytes

    def _simulate(self, is_float: bool) -> Expected:
        """XNNPACK runs only inside a `.pte`, so plain torch that rounds as it does stands in for it."""
        calls = plain_torch.probe_calls(self.model, self.capacity, long_prompt=True)
        simulation = partial(rounding.Simulation, split=self.split)
        plain_run = plain_torch.run_plain(
            self.model, calls, device=self.device, capacity=self.capacity, rounding=simulation
        )
        return Expected(
            calls,
            same_kernels=plain_run.logits,
            plain_torch=plain_run,
            inexact=True,
            limit=FLOAT_LIMIT if is_float else None,
        )

    def build(self, files: Mapping[str, bytes], work: Path) -> Path:
        _release_memory(self.device)
        path = work / "model.pte"
        with executorch.quiet():
            from qtool.export.executorch import program

            program.write(self.model, self.capacity, path, self.split)
        _release_memory(self.device)
        artifact.append(path, {**files, **app_tokenizer.files_for_apps(self.model)})
        return path


def builder_for(format: artifact.Format, device: torch.device) -> type[Builder]:
    if format == "pte":
        return PteBuilder
    return CpuBuilder if device.type == "cpu" else CudaBuilder


def cache_length(model: NativeModel, format: artifact.Format, device: torch.device, asked: int | None) -> int:
    """Return the length of an artifact's cache: as asked, or else the default, within what it can run."""
    _require_support(model.config, format)
    length = model.sequence_length(asked, option("max_seq_length"))
    if builder_for(format, device).follows_long_rope:
        return length
    if asked:
        _check_fixed_rope(model.config, length)
    return long_rope_after(model.config, length) or length


def _require_support(config: DecoderConfig, format: artifact.Format) -> None:
    require_support(config, Target.PTE if format == "pte" else Target.ARTIFACT, f"A .{format}")


def _check_runs_unfused(decoder: Decoder) -> None:
    """Refuse what a CPU's artifact can run only in the fused decoder, which some weight has ruled out."""
    mixers = [branch.mixer for branch in all_branches(decoder.config)]
    if any(mixer.recurrent or mixer.expert_groups for mixer in mixers):
        raise UnavailableError(
            "An artifact with experts or recurrent blocks needs qtool's own kernel for every weight of its "
            f"blocks. {decoder.backend.fallbacks[-1]} Run the folder itself, or quantize in another way."
        )


def _check_fixed_rope(config: DecoderConfig, capacity: int) -> None:
    """Refuse a cache that one rotary table cannot serve."""
    if original_length := long_rope_after(config, capacity):
        raise InputError(
            f"This model's LongRoPE changes its factors after {original_length} tokens, and only a .so or "
            f".pt2 on qtool's CPU kernels can follow that. Pass {option('max_seq_length', original_length)}, "
            "or make a folder with 'qtool quantize', and run that."
        )


def _check_compiler() -> None:
    if sys.platform != "linux":
        raise UnavailableError("A .so or .pt2 is built only on Linux. Use 'qtool quantize' here.")
    build.compiler()
    # Inductor puts this folder's name into command lines and search paths, and does not quote it.
    temporary = tempfile.gettempdir()
    if any(character in temporary for character in " \t'\":"):
        raise UnavailableError(
            f"torch cannot compile in '{temporary}'. Set TMPDIR to a path of plain characters."
        )


def _release_memory(device: torch.device) -> None:
    memory.release(cycles=True)
    if device.type == "cuda":
        torch.cuda.empty_cache()
