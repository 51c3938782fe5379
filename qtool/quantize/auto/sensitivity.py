"""How much each weight matters to the model's KL divergence, from one pass forward and back.

The result is a few `Sample` objects for each unit, on which any scheme can then be tried.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from qtool.errors import CheckError
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.linears import InputGroup
from qtool.models.pretrained import Pretrained
from qtool.numerics.weight import dense
from qtool.quantize.auto.float_pass import first_tokens, float_pass
from qtool.quantize.auto.gradients import GradientPass, GroupGradients
from qtool.quantize.auto.innovations import Innovations
from qtool.quantize.auto.sample import Sample, draw
from qtool.quantize.auto.units import Unit
from qtool.quantize.sources.native import operand_dtype
from qtool.system.progress import Progress, silent

ROWS = 64  # So many rows of a matrix are drawn to stand for all of them.
EXPERTS = 8  # So many of a block's experts are drawn, and they share those rows.
_ROWS_FOR_CHANNEL_SCALES = 512


def measure(
    model: Pretrained,
    units: Collection[Unit],
    sequences: Sequence[list[int]],
    *,
    gptq: bool,
    device: torch.device,
    progress: Progress = silent,
    seed: int = 0,
    scratch: Path | None = None,
) -> dict[Unit, list[Sample]]:
    """Return the samples whose losses add up to each unit's, under GPTQ or else under rounding."""
    sequences = first_tokens(sequences)
    unit_of = {module: unit for unit in units for module in unit}
    sampler = _Sampler(model, unit_of, tokens=sum(map(len, sequences)), gptq=gptq, device=device)
    samples: dict[Unit, list[Sample]] = {unit: [] for unit in units}

    def keep(module: str, sample: Sample) -> None:
        _check_finite(sample, module)
        samples[unit_of[module]].append(sample)

    # On a GPU, only the plain attention kernel has a deterministic gradient.
    attention = nullcontext() if device.type == "cpu" else sdpa_kernel(SDPBackend.MATH)
    with torch.inference_mode(False), attention:
        gradients = float_pass(model, sequences, device=device, scratch=scratch)
        groups = gradients.groups(progress, seed)
        for block in reversed(model.outline.blocks):
            for module, sample in sampler.of_block(islice(groups, len(block.groups))):
                keep(module, sample)
        next(groups, None)  # The pass ends with the embedding.
        for unit in units:
            if unit[0] in (EMBEDDING, HEAD):
                for sample in sampler.of_tables(unit, gradients):
                    keep(unit[0], sample)
    return samples


def _check_finite(sample: Sample, module: str) -> None:
    if not math.isfinite(sample.loss_of_zeros()):
        raise CheckError(
            f"The model overflows on the calibration text, so {module} cannot be measured. "
            "Calibrate on other text, or name a scheme instead of linear:auto."
        )


@dataclass(frozen=True)
class _Sampler:
    model: Pretrained
    unit_of: dict[str, Unit]
    tokens: int
    gptq: bool
    device: torch.device

    def of_block(self, groups: Iterable[GroupGradients]) -> Iterator[tuple[str, Sample]]:
        """Yield samples, each with a module of the unit that it counts toward."""
        alike: defaultdict[tuple[object, ...], list[GroupGradients]] = defaultdict(list)
        for found in groups:
            linears = [linear for linear in found.group.linears if linear.name in self.unit_of]
            if not linears or not found.inputs:
                continue
            if linears[0].expert is None:
                yield from self._of_group(found, ROWS).items()
            else:
                key = tuple((self.unit_of[linear.name][0], linear.shape) for linear in linears)
                alike[key].append(found)
        for experts in alike.values():
            yield from self._of_experts(experts)

    def _of_experts(self, experts: Sequence[GroupGradients]) -> Iterator[tuple[str, Sample]]:
        """Sample the same input group of a block's experts. The busiest are the likeliest to be drawn."""
        energies = torch.stack([_row_energy(found.inputs, found.gradients).sum() for found in experts])
        indices, factors = draw(energies, EXPERTS)
        by_expert = []
        for index in indices.unique().tolist():
            factor = factors[indices == index].sum()
            samples = self._of_group(experts[index], ROWS // len(indices))
            by_expert.append(
                [(name, replace(each, fisher=each.fisher * factor)) for name, each in samples.items()]
            )
        for same_linear in zip(*by_expert, strict=True):
            yield same_linear[0][0], Sample.side_by_side([sample for _, sample in same_linear])

    def _of_group(self, found: GroupGradients, count: int) -> dict[str, Sample]:
        group = found.group
        weights = {module: self._matrix(module) for module in group.rows_by_module if module in self.unit_of}
        inputs = found.inputs
        innovations = self._innovations(group, inputs, list(weights.values()))
        if innovations:
            inputs = list(innovations.of(torch.cat(inputs), are_inputs=True).split([len(x) for x in inputs]))
        energies = group.split(_row_energy(inputs, found.gradients))
        samples = {}
        for module, weight in weights.items():
            squared_norms = torch.linalg.vector_norm(weight, dim=1).float().square()
            rows, factors = draw(energies[module] * squared_norms, count)
            gradients = [group.split(gradient)[module][:, rows] for gradient in found.gradients]
            # Squaring each sequence's gradient, and not each token's, counts what attention adds up.
            squares = [(gradient.T @ x).square_() for x, gradient in zip(inputs, gradients, strict=True)]
            fisher = torch.stack(squares).sum(0) * factors[:, None]
            samples[module] = self._sample(weight[rows], fisher, innovations)
        return samples

    def of_tables(self, unit: Unit, gradients: GradientPass) -> Iterator[Sample]:
        """Yield a sample for each use of a table. A tied one is solved for the head, and has both uses."""
        outline = self.model.outline
        weight = self._matrix(unit[0])
        innovations = None
        if HEAD in unit and gradients.head.vectors:
            group = outline.embedding if EMBEDDING in unit else outline.head
            innovations = self._innovations(group, gradients.head.vectors, [weight])
        for module in unit:
            found = gradients.head if module == HEAD else gradients.embedding
            if not found.vectors:
                raise CheckError(
                    f"This model's code changes {module} before use, so it cannot be measured. "
                    "Give its scheme in the spec, with the 'embedding' key."
                )
            vectors = torch.cat(found.vectors)
            if innovations:
                vectors = innovations.of(vectors, are_inputs=module == HEAD)
            column_energy = torch.cat(found.strengths).square() @ vectors.square()
            rows, factors = draw(found.row_energy, ROWS)
            shares = (factors * found.row_energy[rows] / found.row_energy.sum()).nan_to_num()
            yield self._sample(weight[rows], shares[:, None] * column_energy, innovations)

    def _matrix(self, module: str) -> Tensor:
        matrix = self.model.matrix(module)
        return (matrix if isinstance(matrix, Tensor) else dense(matrix)).to(self.device)

    def _innovations(
        self, group: InputGroup, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Innovations | None:
        if not self.gptq:
            return None
        step = math.ceil(sum(map(len, weights)) / _ROWS_FOR_CHANNEL_SCALES)
        rows = torch.cat([weight[::step] for weight in weights]).float()
        dtype = operand_dtype(self.model.checkpoint.dtype, self.device)
        return Innovations(group, inputs, rows, operand_dtype=dtype)

    def _sample(self, rows: Tensor, squared_gradients: Tensor, innovations: Innovations | None) -> Sample:
        weight = rows.float()
        importance = weight.new_ones(weight.shape[1])
        if innovations:
            weight = weight * innovations.channel_scales
            importance = innovations.importance
        fisher = squared_gradients / (2 * self.tokens)
        return Sample(weight.bfloat16(), fisher.bfloat16(), importance=importance, width=weight.shape[1])


def _row_energy(inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """Return each row's sum over the tokens of its squared gradient, which is near its sum of F."""
    pairs = zip(inputs, gradients, strict=True)
    return torch.stack([x.square().sum(1) @ gradient.square() for x, gradient in pairs]).sum(0)
