"""Lowering KL(teacher || student) with Adam, in one pass over the text.

With the teacher's probabilities p and the student's q, the gradient of a token's KL at the student's logits
is q - p. The teacher runs beside the student, so p is exact and none of it is stored.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from qtool.quantize.tune.forward import Forward
from qtool.quantize.tune.text import Step, count_tokens
from qtool.quantize.tune.weights import StreamedWeights, Student

# These are the peak learning rates of a 2-bit weight. Each further bit halves its error, and so these too.
# At four times this rate for the groups, SmolLM2-135M gets worse.
_GROUP_RATE = 0.005
_ROW_RATE = 0.002
_NORM_RATE = 0.004
_BETAS = (0.8, 0.98)
_EPSILON = 1e-12
_WARM_UP_STEPS = 3


class Distillation:
    def __init__(self, teacher: StreamedWeights, student: Student, forward: Forward, *, steps: int) -> None:
        self.teacher = teacher
        self.student = student
        self.forward = forward
        self.steps = steps
        self.done = 0
        groups = _parameter_groups(student)
        self.parameters: list[Tensor] = [parameter for group in groups for parameter in group["params"]]
        self.optimizer = torch.optim.Adam(groups, betas=_BETAS, eps=_EPSILON)

    @torch.no_grad()
    def kl(self, sequences: Sequence[list[int]]) -> float:
        """Return the student's mean KL from the teacher."""
        total = 0.0
        for ids in sequences:
            log_p = self.forward(self.teacher, ids).log_softmax(-1)
            log_q = self.forward(self.student, ids).log_softmax(-1)
            p = log_p.exp()
            # A model may mask a token with an infinite logit.
            total += float(log_p.sub_(log_q).mul_(p).masked_fill_(p == 0, 0).sum())
        return total / count_tokens(list(sequences))

    def step(self, sequences: Step) -> None:
        for ids in sequences:
            with torch.no_grad():
                p = self.forward(self.teacher, ids).softmax(-1)
            with torch.enable_grad():
                logits = self.forward(self.student, ids)
            at_logits = logits.detach().softmax(-1).sub_(p)
            del p
            logits.backward(at_logits)

        # Each step's gradient gets the same length, so that one hard text cannot swamp Adam's averages.
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        length = torch.nn.utils.get_total_norm(gradients)
        if 0 < length < torch.inf:
            for gradient in gradients:
                gradient.div_(length)
            share = min((self.done + 1) / _WARM_UP_STEPS, 1 - self.done / self.steps)
            for group in self.optimizer.param_groups:
                group["lr"] = share * group["peak_lr"]
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.done += 1
        self._forget()

    def save(self, file: IO[bytes]) -> None:
        state = {"done": self.done, "parameters": self.parameters, "optimizer": self.optimizer.state_dict()}
        torch.save(state, file)

    @torch.no_grad()
    def load(self, file: Path) -> None:
        state = torch.load(file, map_location="cpu", weights_only=True)
        for parameter, saved in zip(self.parameters, state["parameters"], strict=True):
            parameter.copy_(saved)
        self.optimizer.load_state_dict(state["optimizer"])
        self.done = state["done"]
        self._forget()

    def _forget(self) -> None:
        for matrix in self.student.matrices.values():
            matrix.forget()


def _parameter_groups(student: Student) -> list[dict[str, Any]]:
    def group(parameters: Iterable[Tensor], rate: float) -> dict[str, Any]:
        return {"params": list(parameters), "peak_lr": rate}

    matrices = student.matrices.values()
    groups = []
    mean_error = 0.0  # This is relative to a 2-bit weight's, over all the quantized weights.
    weights = sum(matrix.untuned.codes.numel() for matrix in matrices)
    for bits in sorted({matrix.untuned.scheme.bits for matrix in matrices}):
        error = 2.0 ** (2 - bits)
        alike = [matrix for matrix in matrices if matrix.untuned.scheme.bits == bits]
        of_groups = [parameter for matrix in alike for parameter in matrix.group_parameters()]
        groups.append(group(of_groups, error * _GROUP_RATE))
        groups.append(group((matrix.row_gains for matrix in alike), error * _ROW_RATE))
        mean_error += error * sum(matrix.untuned.codes.numel() for matrix in alike) / weights
    groups.append(group((norm.gains for norm in student.norms.values()), mean_error * _NORM_RATE))
    return groups
