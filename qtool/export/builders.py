"""One class for each kind of artifact. Making one loads the model; `build` compiles it, and lets it go."""

import logging
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qtool.errors import InputError, UnavailableError
from qtool.export.aoti import compilation, cuda
from qtool.export.aoti.launch_plan import make_plan
from qtool.export.executorch import app_tokenizer, rounding
from qtool.export.executorch.limits import CONSTRAINTS
from qtool.export.verify import artifact as verify
from qtool.export.verify import reference as baseline
from qtool.formats import artifact
from qtool.kernels import reference
from qtool.kernels.cpu import build, native
from qtool.kernels.gpu import driver
from qtool.models.chain import FusedCpuDecoder
from qtool.models.config import EMBEDDING, DecoderConfig
from qtool.models.decoder import Decoder, backend_for
from qtool.models.layout import branch_layouts
from qtool.models.mixers import require_standard
from qtool.models.pretrained import Pretrained
from qtool.models.rope import long_rope_after
from qtool.numerics.weight import QuantizedWeight, rounding_of
from qtool.runtime.runners import executorch
from qtool.runtime.runners.aoti import this_platform
from qtool.system import memory

log = logging.getLogger(__name__)


class Builder(ABC):
    facts: dict[str, Any]  # for the manifest
    expected: verify.Expected | None = None
    follows_long_rope = False  # Whether the artifact can change LongRoPE's factors as its sequence grows.

    def __init__(
        self, model: Pretrained, format: artifact.Format, capacity: int, device: torch.device, verified: bool
    ) -> None:
        self.model, self.format, self.capacity, self.device = model, format, capacity, device
        require_standard(branch_layouts(model.config), f"A .{format}")
        if not self.follows_long_rope:
            _check_fixed_rope(model.config, capacity)
        self.load(verified)

    @staticmethod
    @abstractmethod
    def check(device: torch.device) -> None: ...

    @abstractmethod
    def load(self, verified: bool) -> None: ...

    @abstractmethod
    def build(self, files: Mapping[str, bytes], work: Path) -> Path:
        """In the empty folder `work`. The artifact is to carry `files`."""


class Cpu(Builder):
    on_gpu = False
    follows_long_rope = True

    @staticmethod
    def check(device: torch.device) -> None:
        _check_compiler()
        if cause := native.missing():
            raise UnavailableError(cause)
        native.path()

    def load(self, verified: bool) -> None:
        self.decoder = self._decoder(verified)
        self.facts = {"cpu_paths": build.built_paths(), "platform": this_platform()}
        if original_length := long_rope_after(self.model.config, self.capacity):
            self.facts["long_rope_after"] = original_length

    def _decoder(self, verified: bool) -> Decoder:
        on_gpu = self.on_gpu
        # The decoders that judge the artifact keep LongRoPE's short factors, so the calls stay within them.
        length = long_rope_after(self.model.config, self.capacity) or self.capacity
        calls = baseline.probe_calls(self.model, length, on_gpu)
        plain = baseline.run_plain(self.model, calls, self.device, self.capacity) if verified else None
        _release(self.device)
        backend = backend_for(self.model, self.device, self_contained=True)
        decoder = Decoder(self.model, backend, self.capacity, one_op=True)
        if backend.ops is reference or (on_gpu and reference.NAME in backend.used):
            raise UnavailableError(f"An artifact holds only qtool's own kernels. {backend.fallbacks[-1]}")
        if not isinstance(decoder.branches, FusedCpuDecoder):
            _check_fixed_rope(self.model.config, self.capacity)
        if plain:
            self.expected = verify.Expected(calls, baseline.run(decoder, calls), plain, on_gpu)
        return decoder

    def _compile(self, payload: bytes, work: Path) -> Path:
        return compilation.compile_decoder(vars(self).pop("decoder"), self.format, payload, work)

    def build(self, files: Mapping[str, bytes], work: Path) -> Path:
        built = self._compile(artifact.bundle(files), work)
        _release(self.device)
        if self.format == "so":
            artifact.seal(built)
        return built


class Cuda(Cpu):
    on_gpu = True
    follows_long_rope = False

    @staticmethod
    def check(device: torch.device) -> None:
        _check_compiler()
        cuda.check_toolchain(device)

    def load(self, verified: bool) -> None:
        decoder, capability = self._decoder(verified), driver.capability(self.device)
        self.plan = make_plan(decoder, lambda launch: launch.compile(capability))
        self.facts = {
            "cuda_arch": f"sm_{capability}",
            "kernels": self.plan.kernels,
            "fallbacks": decoder.backend.fallbacks,
            "platform": this_platform(),
        }

    def _compile(self, payload: bytes, work: Path) -> Path:
        _release(self.device)  # the GPU holds one copy of the weights at a time
        return cuda.compile_plan(
            vars(self).pop("plan"),
            vocab_size=self.model.config.vocab_size,
            device=self.device,
            format=self.format,
            payload=payload,
            work=work,
        )


class Xnnpack(Builder):
    @staticmethod
    def check(device: torch.device) -> None:
        executorch.runtime()

    def load(self, verified: bool) -> None:
        self.model.check_within(CONSTRAINTS)
        linears = {module: s for module, s in self.model.schemes.items() if module != EMBEDDING}
        moved = 0.0
        for module, scheme in linears.items():
            weight = self.model.matrix(module)
            assert isinstance(weight, QuantizedWeight)
            if weight.scales.min() < 0:
                raise CONSTRAINTS.refusal(
                    f"negative scales, which {module} has", "Export the float model with"
                )
            moved = max(moved, rounding_of(weight.scales, torch.bfloat16) if scheme.groupsize else 0)
        if moved:
            log.warning(
                "XNNPACK holds scales as bfloat16, which moves them by up to %.2g%%. No code changes. "
                "To solve on its own grid, export the float model with --quant.",
                100 * moved,
            )
        if any(scheme.bits < 4 for scheme in self.model.schemes.values()):
            log.warning("A .pte holds int2 and int3 codes in four bits each, so they save no space.")
        self.split = (choice := rounding.choose(self.model)).split
        _release(self.device)
        if choice.split:
            log.warning(
                "XNNPACK's rounding of activations would add a KL of %.2g. With the inputs of %d products "
                "split in two, it adds %.2g. Those take twice the arithmetic.",
                *(choice.kl_unsplit, len(choice.split), choice.kl),
            )
        self.facts = {
            "executorch": executorch.version(),
            "delegated_linears": len(linears),
            "scales_moved": moved,
            "split_inputs": sorted(choice.split),
            "rounding_kl": choice.kl,
        }
        if verified:
            calls = baseline.probe_calls(self.model, self.capacity, on_gpu=True)
            simulate = partial(rounding.Simulation, split=self.split)
            plain = baseline.run_plain(self.model, calls, self.device, self.capacity, simulate)
            self.expected = verify.Expected(
                calls, plain.logits, plain, True, None if linears else verify.FLOATS
            )

    def build(self, files: Mapping[str, bytes], work: Path) -> Path:
        _release(self.device)
        with executorch.quiet():
            from qtool.export.executorch import program

            program.write(self.model, self.capacity, path := work / "model.pte", self.split)
        _release(self.device)
        artifact.append(path, {**files, **app_tokenizer.files_for_apps(self.model)})
        return path


def builder_for(format: artifact.Format, device: torch.device) -> type[Builder]:
    return Xnnpack if format == "pte" else Cpu if device.type == "cpu" else Cuda


def cache_length(model: Pretrained, format: artifact.Format, device: torch.device, asked: int | None) -> int:
    """The length of an artifact's cache: as asked, or else the default, within what it runs rightly."""
    require_standard(branch_layouts(model.config), f"A .{format}")
    length = model.context(asked, "--max-seq-length")
    if builder_for(format, device).follows_long_rope:
        return length
    if asked:
        _check_fixed_rope(model.config, length)
    return long_rope_after(model.config, length) or length


def _check_fixed_rope(config: DecoderConfig, capacity: int) -> None:
    """Refuse a cache that one rotary table cannot serve."""
    if original_length := long_rope_after(config, capacity):
        raise InputError(
            f"This model's LongRoPE changes its factors after {original_length} tokens, and only a .so or "
            f".pt2 on qtool's CPU kernels can follow that. Pass --max-seq-length {original_length}, "
            "or run the quantized folder."
        )


def _check_compiler() -> None:
    if sys.platform != "linux":
        raise UnavailableError("A .so or .pt2 is built only on Linux. Use 'qtool quantize' here.")
    build.compiler()
    temporary = tempfile.gettempdir()
    if any(character in temporary for character in " \t'\":"):
        raise UnavailableError(
            f"torch cannot compile in '{temporary}'. Set TMPDIR to a path of plain characters."
        )


def _release(device: torch.device) -> None:
    memory.release(cycles=True)
    if device.type == "cuda":
        torch.cuda.empty_cache()
