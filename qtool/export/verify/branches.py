"""Checks single branches of a loaded decoder against plain torch, on inputs that are made to test them.

A few calls of the whole model reach only some of its experts, and never the end of a real window. And a fault
in one branch of many may move the logits less than the kernels' own rounding does. Here both sides get the
same input, so nothing adds up from block to block.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from qtool.errors import CheckError
from qtool.export.verify.plain_torch import LOOSEST_LIMIT, disturb
from qtool.kernels import Backend
from qtool.models.branch import Branch
from qtool.models.cache import Cache
from qtool.models.decoder import Decoder
from qtool.models.fused_cpu_decoder import FusedCpuDecoder
from qtool.models.layers import BranchList, PackedBranch
from qtool.models.mixers import Attention, Experts, GatedDeltaNet, ShortConvolution
from qtool.models.native import NativeModel
from qtool.models.ring import ring_positions
from qtool.models.rope import RopeTables
from qtool.models.step import ALL_ROWS
from qtool.models.structure import all_branches
from qtool.numerics.weight import dense
from qtool.system import memory

LIMIT = 0.1
"""A limit on |update - expected| / |expected|, where the update is what the branch adds to a token."""

_UNSTEADY_FACTOR = 4  # A branch may also stray this many times as far as it does when slightly disturbed.
_STREAM_SCALE = 0.02  # The inputs are small, so that a 16-bit sum with them keeps the update.
_STEP_TOKENS = 128  # This bounds the memory of plain torch's attention.

_TOKENS_PER_EXPERT = 8
_AIM = 8.0  # A token that is aimed at an expert has a logit for it of this many standard deviations.
_RECURRENT_PROMPT = 70  # This is more than a chunk of DeltaNet's prefill.
_SINGLE_TOKENS = 7
_LAST_CHUNK = 3  # A convolution still sees earlier calls from each of this many tokens.


@dataclass(frozen=True)
class _Trial:
    """Inputs for one branch, and the way to judge its outputs."""

    x: Tensor
    cuts: list[int]
    """The rows at which the calls start, and then the end of the last call."""
    summarize: Callable[[Tensor], dict[str, Tensor]]
    """Turns the distance of each row into a few numbers, each under the name of what it tests."""


def check_branches(model: NativeModel, decoder: Decoder) -> None:
    """Check every expert, every recurrent mixer, and the first layer that has a sliding window."""
    device = decoder.backend.device
    plain_backend = Backend(device, model.checkpoint.dtype, own_kernels=False)
    ropes = None
    for index, branch, trial in _trials(model, decoder.capacity):
        ropes = ropes or RopeTables(model.config, decoder.capacity, device)
        plain = BranchList([PackedBranch(branch, model.checkpoint, plain_backend, ropes)])
        _compare(trial, own=_only(decoder, index), plain=plain, decoder=decoder)
        del plain
        memory.release()


def _only(decoder: Decoder, index: int) -> nn.Module:
    if isinstance(decoder.branches, FusedCpuDecoder):
        return decoder.branches.only(index)
    return BranchList([decoder.branches[index]])


def _trials(model: NativeModel, capacity: int) -> Iterator[tuple[int, Branch, _Trial]]:
    generator = torch.Generator().manual_seed(0)

    def noise(tokens: int) -> Tensor:
        return torch.randn(tokens, model.config.hidden, generator=generator)

    has_seen_window = False
    for index, branch in enumerate(all_branches(model.config)):
        mixer = branch.mixer
        if isinstance(mixer, Experts):
            yield index, branch, _trial_of_experts(mixer, model, noise(mixer.count * _TOKENS_PER_EXPERT))
        elif isinstance(mixer, GatedDeltaNet | ShortConvolution):
            length = min(_RECURRENT_PROMPT + _SINGLE_TOKENS + _LAST_CHUNK, capacity)
            yield index, branch, _trial_of_state(f"the state of {mixer.name}", noise(length))
        elif isinstance(mixer, Attention) and 0 < mixer.window < capacity and not has_seen_window:
            has_seen_window = True
            length = min(ring_positions(mixer.window, capacity) + _STEP_TOKENS, capacity)
            yield index, branch, _trial_of_state(f"the window of {mixer.name}", noise(length))


def _trial_of_state(name: str, x: Tensor) -> _Trial:
    """Run a prompt, single tokens and a last chunk. Each part is judged by its median token."""
    last_chunk = max(len(x) - _LAST_CHUNK, 0)
    prompt = max(last_chunk - _SINGLE_TOKENS, 0)
    cuts = [*range(0, prompt, _STEP_TOKENS), *range(prompt, last_chunk + 1), len(x)]

    def summarize(by_row: Tensor) -> dict[str, Tensor]:
        parts = {
            "a prompt": by_row[:prompt][-_STEP_TOKENS:],
            "single tokens": by_row[prompt:last_chunk],
            "a later chunk": by_row[last_chunk:],
        }
        return {f"{name}, on {part},": rows.median() for part, rows in parts.items() if len(rows)}

    return _Trial(x, cuts, summarize)


def _trial_of_experts(mixer: Experts, model: NativeModel, noise: Tensor) -> _Trial:
    """Aim several tokens at each expert, by adding the direction that raises its logit.

    A near tie among the other experts can send one token elsewhere on the two sides. A broken expert spoils
    all of its tokens, so each expert is judged by the best of them.
    """
    directions = dense(model.checkpoint[f"{mixer.router.name}.weight"]).float()
    if norm := mixer.input_norm:
        directions = directions * (dense(model.checkpoint[f"{norm.name}.weight"]).float() + norm.offset)
    directions = nn.functional.normalize(directions - directions.mean(0), dim=1)
    x = noise + _AIM * directions.repeat(_TOKENS_PER_EXPERT, 1)
    aimed = len(x)

    def summarize(by_row: Tensor) -> dict[str, Tensor]:
        best = by_row[:aimed].view(_TOKENS_PER_EXPERT, mixer.count).amin(0)
        found = {f"expert {expert} of {mixer.name}": distance for expert, distance in enumerate(best)}
        return found | {f"{mixer.name}, on single tokens,": by_row[aimed:].amin()}

    # Single tokens take other kernels, so a few of the tokens run once more, each by itself.
    x = torch.cat([x, x[:_SINGLE_TOKENS]])
    return _Trial(x, [0, *range(aimed, len(x) + 1)], summarize)


@torch.inference_mode()
def _run(branches: nn.Module, x: Tensor, cuts: list[int], decoder: Decoder) -> Tensor:
    """Return the stream after some branches, in float32."""
    states = branches.new_states(decoder.capacity, slots=1)  # type: ignore[operator]
    cache = Cache(states, slots=1, capacity=decoder.capacity, device=x.device)
    outputs = []
    for start, end in pairwise(cuts):
        # Only experts get more tokens than a cache holds, and they keep nothing from token to token.
        for rows in x[start:end].split(decoder.capacity):
            if cache.length(0) + len(rows) > decoder.capacity:
                cache.truncate(0, 0)
            step = cache.step({0: [0] * len(rows)}, ALL_ROWS)
            cache.begin(step)
            outputs.append(branches(rows.clone(), step, states))
            cache.commit(step)
    return torch.cat(outputs).float()


def _compare(trial: _Trial, *, own: nn.Module, plain: BranchList, decoder: Decoder) -> None:
    backend = decoder.backend
    x = (trial.x * _STREAM_SCALE).to(backend.device, backend.activation_dtype)
    expected = _run(plain, x, trial.cuts, decoder)
    update_sizes = (expected - x).norm(dim=1).clamp(min=1e-20)

    def distances_of(branches: nn.Module) -> dict[str, Tensor]:
        found = _run(branches, x, trial.cuts, decoder)
        return trial.summarize(((found - expected).norm(dim=1) / update_sizes).cpu())

    # Each test is written with `not`, so that NaN fails it.
    suspects = {name: distance for name, distance in distances_of(own).items() if not distance <= LIMIT}
    if not suspects:
        return
    disturb(plain)
    strayed = distances_of(plain)
    # A broken expert also spoils some tokens of the others, so the worst suspect is the one to name.
    for name, distance in sorted(suspects.items(), key=lambda suspect: -suspect[1]):
        limit = min(max(LIMIT, _UNSTEADY_FACTOR * float(strayed[name])), LOOSEST_LIMIT)
        if not distance <= limit:
            raise CheckError(
                f"The kernels failed verification, so no artifact was made: {name} is {distance:.2g} from "
                f"plain torch's, and the limit is {limit:.2g}. Try another compiler (CXX), or another format."
            )
