"""An artifact is loaded in a fresh process, and must give the logits of the model that it was made from."""

import subprocess
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from qtool.errors import CheckError
from qtool.formats.artifact import Format
from qtool.kernels import Backend
from qtool.models.decoder import Decoder
from qtool.models.pretrained import Pretrained
from qtool.runtime.sampling import not_finite

# Both bound |a - b| / |b|, for logits less their mean. Unrelated logits give about 1.4.
SAME_KERNELS = 1e-4
PLAIN_TORCH = 0.25  # the kernels round their activations, and plain torch does not

_TEXT = (
    "A lighthouse keeper wrote down the weather each morning, and in 40 years the notebooks filled a wall. "
    "When the lamp was automated, she carried them down the 112 steps and gave them to the village school."
)

Call = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Expected:
    calls: list[Call]
    same_kernels: Tensor
    plain_torch: Tensor


def probe_calls(model: Pretrained, capacity: int) -> list[Call]:
    """A prompt, single tokens, a chunk in the middle, and then a second prompt over the used cache."""
    ids = [i for i in model.tokenizer.encode(_TEXT) if i < model.config.vocab_size] or [0]
    ids = (ids * 48)[: min(48, capacity)]
    cuts = sorted(
        {0, len(ids), *(len(ids) // 2 + step for step in range(3) if len(ids) // 2 + step < len(ids))}
    )
    calls = [(ids[start:end], start) for start, end in pairwise(cuts)]
    calls.append(((ids[:1] + ids[:0:-1])[:7], 0))
    return [(torch.tensor([tokens]), torch.arange(start, start + len(tokens))) for tokens, start in calls]


@torch.no_grad()
def run(decoder: Decoder, calls: list[Call]) -> Tensor:
    logits = torch.cat([decoder(*call) for call in calls])
    if not logits.isfinite().all():
        raise not_finite()
    return logits


def run_plain(model: Pretrained, calls: list[Call]) -> Tensor:
    backend = Backend(torch.device("cpu"), model.checkpoint.dtype, fused=False)
    return run(Decoder(model, backend, max(int(positions[-1]) + 1 for _, positions in calls)), calls)


def _distances(logits: Tensor, expected: Tensor) -> Tensor:
    logits, expected = (each - each.mean(-1, keepdim=True) for each in (logits, expected))
    return (logits - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)


def check(path: Path, format: Format, expected: Expected, work: Path) -> dict[str, float]:
    """The distances that were measured."""
    torch.save(expected.calls, calls := work / "calls.pt")
    probe, results = Path(__file__).with_name("probe.py"), work / "logits.pt"
    command = [sys.executable, "-P", probe, format, path.absolute(), calls, results]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")  # type: ignore[arg-type]
    if done.returncode:
        last = done.stderr.strip().splitlines()[-1:] or [f"exit status {done.returncode}"]
        raise _failed(f"it did not run in a fresh process ({last[0]})")
    logits = torch.load(results, weights_only=True)
    if logits.shape != expected.same_kernels.shape:
        raise _failed(f"its logits have the shape {list(logits.shape)}")
    same = float(_distances(logits, expected.same_kernels).max())
    plain = float(_distances(logits, expected.plain_torch).median())
    if not same <= SAME_KERNELS:
        raise _failed(f"its logits are {same:.2g} from the model's, and the limit is {SAME_KERNELS}")
    if not plain <= PLAIN_TORCH:
        raise _failed(f"its logits are {plain:.2g} from plain torch's, and the limit is {PLAIN_TORCH}")
    return {"distance_same_kernels": same, "distance_plain_torch": plain}


def _failed(cause: str) -> CheckError:
    return CheckError(
        f"The artifact failed verification, and was not kept: {cause}. "
        "Try another compiler (CXX), or run the quantized folder with 'qtool generate'."
    )
