"""The calibration tokens' residual streams, carried through the model one branch at a time."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from qtool.distributed.process_group import ProcessGroup
from qtool.kernels import Backend
from qtool.models.config import DecoderConfig
from qtool.models.layers import Attention, Norm, kv_scale_names, mixer, read_norm
from qtool.models.layout import BranchLayout, InputGroup
from qtool.models.rope import SequenceRopes
from qtool.numerics.weight import Weight, dense, row_chunks
from qtool.quantize.calibration.activation_store import ActivationStore, Batch
from qtool.quantize.calibration.input_statistics import Inputs, InputStatistics
from qtool.quantize.memory_settings import GPU_CHUNK
from qtool.quantize.solver import Solver, Weights, check_finite, fp8_scale
from qtool.system import memory

_KEEP_BYTES = 1 << 29  # a mixer's output is kept for the second pass up to this size, else computed again


def keeps(tokens: int, width: int, offload: bool) -> bool:
    return not offload and 4 * tokens * width <= _KEEP_BYTES


class NativeSource:
    def __init__(
        self,
        config: DecoderConfig,
        embeddings: tuple[Weight, Weight],
        sequences: Sequence[list[int]],
        batch_size: int,
        device: torch.device,
        operands: torch.dtype,
        team: ProcessGroup,
        scratch: Path | None,
        offload: bool,
    ) -> None:
        """`embeddings` are the float one and the one that is stored. Streams and sums are always float32.

        Each rank of a team takes a share of the sequences.
        """
        self.config, self.operands, self.device, self.offload = config, operands, device, offload
        self.backend, self.team = Backend(device, torch.float32, fused=False), team
        self.longest, sequences = max(map(len, sequences)), sequences[self.team.rank :: self.team.size]
        self.tokens = sum(map(len, sequences))
        self.ropes = SequenceRopes(config, self.longest, device)
        self.positions = torch.arange(self.longest, device=device)
        self.batches = ActivationStore(
            embeddings, sequences, batch_size, device, config.embedding_gain, scratch, offload
        )

    def solve_branch(self, layout: BranchLayout, weights: Weights, solver: Solver, kv_cache: bool) -> None:
        """Quantize a branch's linears in `weights`, and move both streams past it.

        Each pass makes its own float32 matrices, so that none is held during a solve.
        """
        floats = dict(weights)
        self.solve_normed(layout.in_proj, weights, solver)
        self.batches.leave_room(_solve_bytes(layout.out_proj))
        inputs = self._advance_x(layout, floats, weights, solver)
        del floats
        memory.release()
        unfolded = {
            name: w for name, w in weights.items() if name.removesuffix(".weight") not in layout.out_proj.rows
        }
        scales = solver.solve(layout.out_proj, weights, inputs)
        del inputs
        if kv_cache and layout.mixer == "attention":
            weights |= self._kv_scales(layout, weights)
        self._advance_z(layout, unfolded, weights, scales)
        memory.release()

    def _advance_x(
        self, layout: BranchLayout, floats: Weights, weights: Weights, solver: Solver
    ) -> Inputs | None:
        """Through the float branch. On the way, gathers the out_proj linear's inputs if it needs them."""
        group, produced = layout.out_proj, torch.zeros(sum(layout.in_proj.rows.values()), device=self.device)
        mix_x, post_norm = self._mixing(layout, floats), self._post_norm(layout, weights)
        mix_z = self._mixing(layout, weights, produced) if solver.needs_inputs(group) else None
        products = solver.needs_products(group)
        matrix = _stacked(group, weights, torch.float32 if products else self.operands)
        moments = InputStatistics(
            matrix if products else torch.empty_like(matrix[:0], dtype=torch.float32), products, self.operands
        )
        out_proj, keep = (
            self._projection(group, weights, matrix),
            keeps(self.tokens, group.width, self.offload),
        )
        bias = sum(dense(weights[f"{m}.bias"]) for m in group.rows if group.bias)

        def advance(batch: Batch) -> None:
            x = mix_x(stream := batch.x.to(self.device), batch.lengths)
            y = out_proj(x)
            after = stream + (post_norm(y) if post_norm else y)
            if mix_z:
                z = mix_z(rounded := batch.z.to(self.device), batch.lengths)
                # Behind a norm, a layer cannot undo the stream's error, and only its own output counts.
                moments.add(
                    x, z, (torch.zeros_like(y), y) if post_norm else (stream - rounded, after), y - bias
                )
                batch.mixed = z.to(self.batches.home) if keep else None
            batch.x.copy_(after)

        self.batches.each(advance)
        if not mix_z:
            return None
        inputs, rows = moments.finish(self.team), layout.in_proj.rows
        peaks = self.team.all_reduce_max(produced).split(list(rows.values()))
        inputs.produced = dict(zip(rows, peaks, strict=True))[group.producer]
        return inputs

    def _advance_z(
        self, layout: BranchLayout, unfolded: Weights, weights: Weights, scales: Tensor | None
    ) -> None:
        """`unfolded` are the weights before `scales` were folded into them."""
        mix = cache(lambda: self._mixing(layout, unfolded))
        out_proj, post_norm = self._projection(layout.out_proj, weights), self._post_norm(layout, weights)

        def advance(batch: Batch) -> None:
            stream = batch.z.to(self.device)
            z = mix()(stream, batch.lengths) if batch.mixed is None else batch.mixed.to(self.device)
            y = out_proj(z if scales is None else z / scales)
            batch.z.copy_((post_norm(y) if post_norm else y).add_(stream))
            batch.mixed = None

        self.batches.each(advance)

    def solve_normed(self, group: InputGroup, weights: Weights, solver: Solver) -> None:
        """Quantize linears that read the normalised stream."""
        self.batches.leave_room(_solve_bytes(group))
        inputs = None
        if solver.needs_inputs(group):
            norm, blank = self._norm(group, weights), torch.empty(0, group.width, device=self.device)
            moments = InputStatistics(blank, solver.needs_products(group), self.operands)
            self.batches.each(lambda b: moments.add(norm(b.x.to(self.device)), norm(b.z.to(self.device))))
            inputs = moments.finish(self.team)
        solver.solve(group, weights, inputs)
        memory.release()

    def _norm(self, group: InputGroup, weights: Weights) -> Norm:
        return read_norm(self.config, group.producer, weights, self.backend)

    def _post_norm(self, layout: BranchLayout, weights: Weights) -> Norm | None:
        return read_norm(self.config, layout.post_norm, weights, self.backend) if layout.post_norm else None

    def _projection(
        self, group: InputGroup, weights: Weights, stacked: Tensor | None = None
    ) -> Callable[[Tensor], Tensor]:
        matrix = _stacked(group, weights, self.operands) if stacked is None else stacked.to(self.operands)
        bias = torch.cat([dense(weights[f"{m}.bias"]) for m in group.rows]) if group.bias else None

        def project(x: Tensor) -> Tensor:
            y = F.linear(x.to(self.operands), matrix).float()
            return y if bias is None else y.add_(bias)

        return project

    def _mixing(
        self, layout: BranchLayout, weights: Weights, peaks: Tensor | None = None
    ) -> Callable[[Tensor, list[int]], Tensor]:
        """From a residual stream to the out_proj linear's input, by the weights as they are now.

        `peaks` gathers the largest magnitude of each of the in_proj linears' outputs.
        """
        norm, in_proj = self._norm(layout.in_proj, weights), self._projection(layout.in_proj, weights)
        mix = mixer(self.config, layout, weights, self.backend, self.longest)

        def run(stream: Tensor, lengths: list[int]) -> Tensor:
            inner = in_proj(norm(stream))
            if peaks is not None:
                torch.maximum(peaks, inner.amax(0).maximum(-inner.amin(0)), out=peaks)
            if layout.mixer != "attention":  # each token stands alone
                return mix(inner, *self._placing(layout, self.longest))
            return torch.cat([mix(part, *self._placing(layout, len(part))) for part in inner.split(lengths)])

        return run

    def _placing(self, layout: BranchLayout, length: int) -> tuple[Tensor, Tensor]:
        """The positions and the rotary table of a sequence that has `length` tokens."""
        return self.positions[:length], self.ropes.table(layout.rope, length)

    def _kv_scales(self, layout: BranchLayout, weights: Weights) -> dict[str, Weight]:
        norm, in_proj = self._norm(layout.in_proj, weights), self._projection(layout.in_proj, weights)
        attention = Attention(self.config, layout, weights, self.backend, 1)
        peaks = torch.zeros(2, device=self.device)

        def gather(batch: Batch) -> None:
            for qkv in in_proj(norm(batch.z.to(self.device))).split(batch.lengths):
                pair = attention.keys_and_values(qkv, *self._placing(layout, len(qkv)))
                torch.maximum(peaks, torch.stack([each.abs().max() for each in pair]), out=peaks)

        self.batches.each(gather)
        check_finite(self.team.all_reduce_max(peaks), layout.out_proj.producer)
        return dict(zip(kv_scale_names(layout), map(fp8_scale, peaks), strict=True))


def _solve_bytes(group: InputGroup) -> int:
    """A generous count of the float32 copies of a Hessian and of the weights."""
    return 4 * (4 * group.width**2 + 12 * min(group.width * sum(group.rows.values()), GPU_CHUNK))


def _stacked(group: InputGroup, weights: Weights, dtype: torch.dtype) -> Tensor:
    parts = [weights[f"{module}.weight"] for module in group.rows]
    matrix = dense(parts[0][:1]).new_empty(sum(group.rows.values()), group.width, dtype=dtype)
    for place, part in zip(matrix.split(list(group.rows.values())), parts, strict=True):
        for rows in row_chunks(part.shape, 1 << 22):
            place[rows] = dense(part[rows])
    return matrix


def operand_dtype(model_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """For the products over the tokens. A bf16 model's own is three times as fast on a CPU that has it."""
    has_bf16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_bf16 and model_dtype == torch.bfloat16 else torch.float32
