"""The calibration tokens' residual streams, carried through the model one branch at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.kernels import Backend
from qtool.models.config import DecoderConfig
from qtool.models.layers import Attention, Norm, kv_scale_names, mixer, read_norm
from qtool.models.layout import BranchLayout, InputGroup
from qtool.models.rope import rope_tables
from qtool.quantize.batches import Batch, Batches
from qtool.quantize.moments import Moments
from qtool.quantize.solver import Solver, Weights, check_finite, fp8_scale
from qtool.weight import Weight, dense

_KEEP_BYTES = 1 << 29  # a mixer's output is kept for the second pass up to this size, else computed again


class Streams:
    def __init__(
        self,
        config: DecoderConfig,
        embeddings: tuple[Weight, Weight],
        sequences: Sequence[list[int]],
        batch_size: int,
        device: torch.device,
        operands: torch.dtype = torch.float32,
    ) -> None:
        """`embeddings` are the float one and the one that is stored. Streams and sums are always float32."""
        self.config, self.operands = config, operands
        self.backend = Backend(device, torch.float32, fused=False)
        self.longest = max(map(len, sequences))
        self.tokens = sum(map(len, sequences))
        self.ropes = rope_tables(config, self.longest).to(device).split(self.longest)
        self.positions = torch.arange(self.longest, device=device)
        self.batches, self.device = (
            Batches(embeddings, sequences, batch_size, device, config.embedding_gain),
            device,
        )

    def solve_branch(self, layout: BranchLayout, weights: Weights, solver: Solver, kv_cache: bool) -> None:
        """Quantize a branch's linears in `weights`, and move both streams past it."""
        mix_x = self._mixing(layout, weights)
        self.solve_normed(layout.inward, weights, solver)
        produced = torch.zeros(sum(layout.inward.rows.values()), device=self.device)
        mix_z = self._mixing(layout, weights, produced)

        self.batches.leave_room(_solve_bytes(layout.outward))
        outward = self._projection(layout.outward, weights)
        moments = self._moments(layout.outward, weights, solver)
        keep = moments and 4 * self.tokens * layout.outward.width <= _KEEP_BYTES
        bias = sum(dense(weights[f"{m}.bias"]) for m in layout.outward.rows if layout.outward.bias)

        post_norm = (
            read_norm(self.config, layout.post_norm, weights, self.backend) if layout.post_norm else None
        )

        def advance_x(batch: Batch) -> None:
            x = mix_x(stream := batch.x.to(self.device), batch.lengths)
            y = outward(x)
            after = stream + (post_norm(y) if post_norm else y)
            if moments:
                z = mix_z(rounded := batch.z.to(self.device), batch.lengths)
                # Behind a norm, a layer cannot undo the stream's error, and only its own output counts.
                moments.add(
                    x, z, (torch.zeros_like(y), y) if post_norm else (stream - rounded, after), y - bias
                )
                batch.mixed = z.to(self.batches.home) if keep else None
            batch.x.copy_(after)

        self.batches.each(advance_x)
        if inputs := moments.finish() if moments else None:
            peaks = dict(
                zip(layout.inward.rows, produced.split(list(layout.inward.rows.values())), strict=True)
            )
            inputs.produced = peaks[layout.outward.producer]
        scales = solver.solve(layout.outward, weights, inputs)
        if kv_cache and layout.mixer == "attention":
            weights |= self._kv_scales(layout, weights)

        outward = self._projection(layout.outward, weights)

        def advance_z(batch: Batch) -> None:
            stream = batch.z.to(self.device)
            z = mix_z(stream, batch.lengths) if batch.mixed is None else batch.mixed.to(self.device)
            y = outward(z if scales is None else z / scales)
            batch.z.copy_((post_norm(y) if post_norm else y).add_(stream))
            batch.mixed = None

        self.batches.each(advance_z)

    def solve_normed(self, group: InputGroup, weights: Weights, solver: Solver) -> None:
        """Quantize linears that read the normalised stream."""
        self.batches.leave_room(_solve_bytes(group))
        if moments := self._moments(group, weights, solver):
            norm = self._norm(group, weights)
            self.batches.each(lambda b: moments.add(norm(b.x.to(self.device)), norm(b.z.to(self.device))))
        solver.solve(group, weights, moments.finish() if moments else None)

    def _norm(self, group: InputGroup, weights: Weights) -> Norm:
        return read_norm(self.config, group.producer, weights, self.backend)

    def _projection(self, group: InputGroup, weights: Weights) -> Callable[[Tensor], Tensor]:
        matrix = _stacked(group, weights, "weight").to(self.operands)
        bias = _stacked(group, weights, "bias") if group.bias else None

        def project(x: Tensor) -> Tensor:
            y = F.linear(x.to(self.operands), matrix).float()
            return y if bias is None else y.add_(bias)

        return project

    def _moments(self, group: InputGroup, weights: Weights, solver: Solver) -> Moments | None:
        if not solver.needs_inputs(group):
            return None
        return Moments(_stacked(group, weights, "weight"), solver.needs_products(group), self.operands)

    def _mixing(
        self, layout: BranchLayout, weights: Weights, peaks: Tensor | None = None
    ) -> Callable[[Tensor, list[int]], Tensor]:
        """From a residual stream to the outward linear's input, by the weights as they are now.

        `peaks` gathers the largest magnitude of each of the inward linears' outputs.
        """
        norm, inward = self._norm(layout.inward, weights), self._projection(layout.inward, weights)
        mix = mixer(self.config, layout, weights, self.backend, self.longest)

        def run(stream: Tensor, lengths: list[int]) -> Tensor:
            inner = inward(norm(stream))
            if peaks is not None:
                torch.maximum(peaks, inner.amax(0).maximum(-inner.amin(0)), out=peaks)
            if layout.mixer != "attention":  # each token stands alone
                return mix(inner, self.positions, self.ropes[layout.rope])
            parts = inner.split(lengths)
            return torch.cat(
                [mix(part, self.positions[: len(part)], self.ropes[layout.rope]) for part in parts]
            )

        return run

    def _kv_scales(self, layout: BranchLayout, weights: Weights) -> dict[str, Weight]:
        norm, inward = self._norm(layout.inward, weights), self._projection(layout.inward, weights)
        attention = Attention(self.config, layout, weights, self.backend, 1)
        peaks = torch.zeros(2, device=self.device)

        def gather(batch: Batch) -> None:
            for qkv in inward(norm(batch.z.to(self.device))).split(batch.lengths):
                pair = attention.keys_and_values(qkv, self.positions[: len(qkv)], self.ropes[layout.rope])
                torch.maximum(peaks, torch.stack([each.abs().max() for each in pair]), out=peaks)

        self.batches.each(gather)
        check_finite(peaks, layout.outward.producer)
        return dict(zip(kv_scale_names(layout), map(fp8_scale, peaks), strict=True))


def _solve_bytes(group: InputGroup) -> int:
    """A generous count of the float32 copies of a Hessian and of the weights."""
    return 4 * group.width * (7 * group.width + 12 * sum(group.rows.values()))


def _stacked(group: InputGroup, weights: Weights, kind: str) -> Tensor:
    return torch.cat([dense(weights[f"{module}.{kind}"]) for module in group.rows])


def operand_dtype(model_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """For the products over the tokens. A bf16 model's own is three times as fast on a CPU that has it."""
    has_bf16 = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return torch.bfloat16 if has_bf16 and model_dtype == torch.bfloat16 else torch.float32
