"""What calibration learns about the input of a group of linears.

    X   [tokens, columns]   the group's input in the float model
    Z   [tokens, columns]   its input in the model as quantized so far
    W   [rows, columns]     its float weights
    E   [tokens, rows]      the output that is wanted, minus Z W', where ' marks a transpose

A solver needs two sums over the tokens: the Gram matrix Z'Z, and the error's correlation E'Z. What output is
wanted depends on the linear:

- Most linears should give the float model's output, X W'. Then E'Z = W (X - Z)'Z. Only (X - Z)'Z is summed,
  which is the smaller matrix, and rows of W multiply it as they are solved.
- A linear that adds to the residual stream should also undo the stream's error R, which is the float model's
  stream minus the quantized one's. It should give Y = R + X W', so E'Z = Y'Z - W Z'Z. Whatever reads the
  stream normalizes it first, so each token's Y and Z are divided by the root mean square of its stream.
  If a norm lies between the linear and the stream, R is 0, and the root mean square is that of its output.

For the linears that make keys and values, a sequence's first token counts for more: see `sink_importance`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.distributed.process_group import ProcessGroup
from qtool.numerics.floats import column_peaks
from qtool.numerics.precision import full_precision, tensor_cores
from qtool.quantize.calibration.token_sample import TokenSample
from qtool.quantize.methods.hessian import strips

# A token whose stream is nearly zero would outweigh all the others, so a token's mean square counts as at
# least this share of the median token's in its batch.
_SMALLEST_SHARE_OF_MEDIAN = 1 / 16
_EPSILON = 1e-12
_SINK_SHARE = 0.1  # A sequence's first token gains this share of the whole sequence's squared input.
_LARGEST_SINK_WEIGHT = 1e4  # This bounds the weight of a first token whose input is nearly zero.


@dataclass
class Inputs:
    """The finished statistics. Where no method needs the two matrices, they have no columns."""

    peak: Tensor
    """Each channel's largest magnitude in Z."""
    gram: Tensor
    """Z'Z. For a linear that adds to the stream, each token of Z is first divided by its stream's RMS."""
    correlation: Tensor
    """E'Z, or (X - Z)'Z if `is_input_error`."""
    is_input_error: bool = False
    producer_peak: Tensor | None = None
    """Where a linear produces the inputs, the largest magnitude of each of that linear's own outputs."""
    sample: Tensor | None = None
    """Some of this rank's rows of Z, on the host, if the channel scales are to be searched on them."""

    def error_correlation(self, weight: Tensor, rows: slice) -> Tensor:
        """Return E'Z for these rows of the group. `weight` has their floats, in the product's dtype."""
        if self.is_input_error:
            return weight @ self.correlation.to(weight.dtype)
        return self.correlation[rows]

    def divide(self, scales: Tensor) -> None:
        """Account for channel scales, which divide X and Z, and multiply the columns of W."""
        self.peak /= scales
        self.sample = None
        if self.gram.numel():
            self.gram.div_(scales).div_(scales[:, None])
            self.correlation /= scales
            if self.is_input_error:
                self.correlation /= scales[:, None]


@dataclass(frozen=True)
class StreamTarget:
    """What a linear that adds to the residual stream should give for a batch. Each is [tokens, rows]."""

    stream_error: Tensor
    """R."""
    float_output: Tensor
    """X W'."""
    weigh_by: Tensor
    """What the next norm reads in the float model. Each token is divided by its root mean square in this."""


class InputStatistics:
    """Sums the statistics over batches of tokens."""

    def __init__(
        self,
        weight: Tensor,
        needs_gram: bool,
        operand_dtype: torch.dtype = torch.float32,
        *,
        keeps_sample: bool = False,
    ) -> None:
        """Without `needs_gram`, only the peaks are kept. Matrices are multiplied in `operand_dtype`.

        `weight` is W. It needs rows only with `needs_gram`, for a linear that adds to the residual stream.
        """
        self.weight = weight
        self.needs_gram = needs_gram
        self.operand_dtype = operand_dtype
        columns = weight.shape[1]
        self._peak = weight.new_zeros(columns)
        # Z'Z is symmetric, so only the strips on and above its diagonal are summed.
        self._gram = weight.new_zeros(columns, columns if needs_gram else 0)
        self._wanted_correlation: Tensor | None = None  # Y'Z
        self._input_error_correlation: Tensor | None = None  # (X - Z)'Z
        self._sample = TokenSample(columns) if keeps_sample else None

    def add(
        self,
        x: Tensor | None,
        z: Tensor,
        target: StreamTarget | None = None,
        importance: Tensor | None = None,
    ) -> None:
        """Add a batch of X and Z. Only a linear that adds to the residual stream has a `target`.

        `importance` [tokens, 1] multiplies each token's error, as an expert's gate does. Without X there is
        no correlation, and the statistics serve only to choose channel scales.

        With float32 operands, which a GPU always uses, no sum changes before the last allocation. So a batch
        that ran out of the GPU's memory can be added again.
        """
        torch.maximum(self._peak, column_peaks(z), out=self._peak)
        if not self.needs_gram:
            return
        unweighted = z
        if x is None:
            z = (z if importance is None else z * importance).to(self.operand_dtype)
        elif target is None:
            input_error = x - z
            if importance is not None:
                input_error *= importance
                z = z * importance
            z = z.to(self.operand_dtype)
            self._input_error_correlation = _accumulate(self._input_error_correlation, input_error, z)
            del input_error
        else:
            wanted = target.stream_error + target.float_output
            token_weights = _inverse_rms(target.weigh_by)
            if importance is not None:
                token_weights *= importance
            token_weights = token_weights.to(z.dtype)  # Y and Z must have the very same weights.
            z = (z * token_weights).to(self.operand_dtype)
            self._wanted_correlation = _accumulate(self._wanted_correlation, wanted.mul_(token_weights), z)
        for strip in strips(z.shape[1]):
            _accumulate(self._gram[strip, strip.start :], z[:, strip], z[:, strip.start :])
        if self._sample:
            self._sample.add(unweighted)

    def finish(self, process_group: ProcessGroup) -> Inputs:
        """Return the sums over the tokens of all the ranks."""
        process_group.barrier()  # The barrier runs on gloo, which notices a dead rank at once.
        peak = process_group.all_reduce_max(self._peak)
        if not self.needs_gram:
            return Inputs(peak=peak, gram=self._gram, correlation=self.weight[:, :0])
        gram = process_group.all_reduce_sum(self._gram)
        _mirror_upper_triangle(gram)
        if self._wanted_correlation is not None:
            correlation = process_group.all_reduce_sum(self._wanted_correlation)
            # With bfloat16 operands, each batch's share of both sums was rounded to bfloat16. The sums are
            # nearly equal, so their difference carries that rounding as noise.
            with full_precision():
                correlation.addmm_(self.weight, gram, alpha=-1)  # E'Z = Y'Z - W Z'Z
            return Inputs(peak=peak, gram=gram, correlation=correlation)
        if self._input_error_correlation is None:
            return Inputs(peak=peak, gram=gram, correlation=gram[:0])
        correlation = process_group.all_reduce_sum(self._input_error_correlation)
        sample = self._sample.rows if self._sample else None
        return Inputs(peak=peak, gram=gram, correlation=correlation, is_input_error=True, sample=sample)


def sink_importance(x: Tensor, lengths: list[int]) -> Tensor:
    """Return an `importance` [tokens, 1] that stresses the first token of each of the sequences in X.

    Most heads rest their attention on that token, the *attention sink* (Xiao et al., 2023). So an error in
    its key or value reaches every later token, although it is one of hundreds, and its input is often small.
    """
    squares = torch.linalg.vector_norm(x, dim=1).square_()
    weights = torch.ones_like(squares)
    for own_weights, own_squares in zip(weights.split(lengths), squares.split(lengths), strict=True):
        gain = _SINK_SHARE * own_squares.sum() / own_squares[0].clamp(min=_EPSILON)
        own_weights[0] += gain.clamp(max=_LARGEST_SINK_WEIGHT)
    return weights.sqrt_().unsqueeze(1)


def _inverse_rms(stream: Tensor) -> Tensor:
    """Return one over each token's root mean square, as [tokens, 1]."""
    mean_squares = torch.linalg.vector_norm(stream, dim=-1, keepdim=True).square_().div_(stream.shape[-1])
    return mean_squares.maximum(mean_squares.median() * _SMALLEST_SHARE_OF_MEDIAN + _EPSILON).rsqrt_()


def _mirror_upper_triangle(matrix: Tensor) -> None:
    for strip in strips(len(matrix)):
        on_diagonal = matrix[strip, strip].triu_()
        on_diagonal.add_(on_diagonal.triu(1).T)
        matrix[strip.stop :, strip] = matrix[strip, strip.stop :].T


def _accumulate(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add left' right to a float32 total, or start one. The product is computed in `right`'s dtype."""
    with tensor_cores(right.device):
        if total is not None and total.dtype == right.dtype:
            return total.addmm_(left.T, right)
        product = left.to(right.dtype).T @ right
    return product.float() if total is None else total.add_(product)
