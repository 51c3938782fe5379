"""The memory, disk and time that tuning will take. It runs in one process, when the block loop has ended."""

import math

import torch

from qtool.models.config import HEAD
from qtool.models.linears import InputGroup
from qtool.models.native import NativeModel
from qtool.quantize.estimate import JOURNAL_ENTRIES, ResourceEstimate, measure_speeds
from qtool.quantize.job import Job
from qtool.quantize.tune.text import TuningText, count_tokens
from qtool.quantize.tune.weights import WIDENED_AT_ONCE_ON_CPU, WIDENED_AT_ONCE_ON_GPU

_FLOAT32 = 4
_LIBRARY_BYTES = 160 << 20  # Autograd and the optimizer first touch this much code and buffers.
_READ_CHUNK = 1 << 24  # At most this many weights of a float matrix are read at a time.
_SMALLEST_USUAL_GROUP = 16  # Until linear:auto has chosen, groups count as this small, with offsets.

# These count float32 copies of the tensor that each names.
_PARAMETER_COPIES = 5  # They are the value, its gradient, Adam's two moments, and two stored forms.
_SAVED_PARAMETER_COPIES = 3
_LOGIT_COPIES = 4
_CHUNK_COPIES = 3
# Autograd takes about this many copies of each product's inputs and outputs, with the allocator's gaps.
_NATIVE_ACTIVATION_COPIES = 4
_TRANSFORMERS_ACTIVATION_COPIES = 5

# For each token, a weight meets the teacher's product, the student's, and the student's two gradients.
_PRODUCTS = 4
_PRODUCTS_TO_JUDGE = 4  # Both models run, before tuning and after it.
_NARROW_SPEEDUP = 2  # This is for bfloat16 operands against float32 ones, with the rest of the forward.
_SWEEPS_PER_SEQUENCE = 12  # Widening, reading and gradients go over each weight about this often.


class TuningEstimate:
    def __init__(self, job: Job) -> None:
        assert job.calibration
        self.job = job
        self.outline = job.model.outline
        self.text = TuningText.of(job.calibration)
        self.share_by_block: dict[int, float] = {}
        """The share of the tokens that an average expert gets."""
        if not isinstance(job.model, NativeModel):
            from qtool.quantize.sources.transformers.estimate import shares_of_an_expert

            self.share_by_block = shares_of_an_expert(job.model)

    def needs(self) -> ResourceEstimate:
        job = self.job
        codes = 0
        parameters = 0
        for module, recipe in job.plan.recipes.items():
            if module == HEAD and job.shares_head():
                continue
            rows, columns = self.outline.matrix_shapes[module]
            scheme = recipe.scheme
            groupsize = _SMALLEST_USUAL_GROUP if job.plan.automatic else scheme.group(columns)
            kinds = 2 if scheme.grid_info.has_offsets or job.plan.automatic else 1
            codes += rows * columns
            parameters += rows * (1 + kinds * columns // groupsize)

        is_on_cpu = job.device.type == "cpu"
        largest = max(map(math.prod, self.outline.matrix_shapes.values()))
        widened = WIDENED_AT_ONCE_ON_CPU if is_on_cpu else WIDENED_AT_ONCE_ON_GPU
        chunk = _CHUNK_COPIES * _FLOAT32 * min(largest, max(widened, _READ_CHUNK))
        working = codes + _PARAMETER_COPIES * _FLOAT32 * parameters + chunk + self._activation_bytes()
        writing = 2 * job.model.checkpoint.dtype.itemsize * max(largest, self._largest_block())
        host = codes + _PARAMETER_COPIES * _FLOAT32 * parameters + writing if is_on_cpu else writing
        return ResourceEstimate(
            host=_LIBRARY_BYTES + (max(host, working) if is_on_cpu else host),
            device=0 if is_on_cpu else working,
            disk=job.size() + JOURNAL_ENTRIES * _SAVED_PARAMETER_COPIES * _FLOAT32 * parameters,
        )

    def seconds(self) -> float:
        speeds = measure_speeds(self.job.device)
        multiply_add = speeds.multiply_add
        if self.job.operand_dtype != torch.float32:
            multiply_add /= _NARROW_SPEEDUP
        groups = [*self.outline.groups, self.outline.head]
        per_token = sum(self._share_of(group) * group.size for group in groups)
        text = self.text
        products = _PRODUCTS * count_tokens(text.learnt) + _PRODUCTS_TO_JUDGE * count_tokens(text.held_back)
        sweeps = _SWEEPS_PER_SEQUENCE * (len(text.learnt) + len(text.held_back))
        weights = sum(group.size for group in groups)
        return multiply_add * products * per_token + speeds.element * sweeps * weights

    def _activation_bytes(self) -> int:
        is_native = isinstance(self.job.model, NativeModel)
        copies = _NATIVE_ACTIVATION_COPIES if is_native else _TRANSFORMERS_ACTIVATION_COPIES
        per_token = sum(
            self._share_of(group) * (group.width + group.size // group.width) for group in self.outline.groups
        )
        logits = _LOGIT_COPIES * self.outline.vocab_size
        return round(_FLOAT32 * self.text.longest * (copies * per_token + logits))

    def _largest_block(self) -> int:
        """Return the weights of the largest block."""
        return max(sum(group.size for group in block.groups) for block in self.outline.blocks)

    def _share_of(self, group: InputGroup) -> float:
        linear = group.linears[0]
        if linear.expert is None or linear.block is None:
            return 1
        return self.share_by_block.get(linear.block, 1)
