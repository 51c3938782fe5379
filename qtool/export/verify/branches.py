"""Checks single branches of a loaded decoder against plain torch, on inputs that are made to test them.

A few calls of the whole model reach only some of its experts, and never the end of a real window. And a fault
in one branch of many may move the logits less than the kernels' own rounding does. Here both sides get the
same input, so nothing adds up from block to block.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from qtool.errors import CheckError
from qtool.export.verify.plain_torch import LOOSEST_LIMIT, disturb
from qtool.kernels import Backend, reference
from qtool.models.branch import Branch
from qtool.models.cache import Cache
from qtool.models.config import DecoderConfig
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
_JUDGING_TOKENS = 6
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
    """Check the experts, every recurrent mixer, and the first layer that has a sliding window."""
    branches = _branches_to_check(model.config, decoder.capacity)
    if not branches:
        return
    device = decoder.backend.device
    plain_backend = Backend(device, model.checkpoint.dtype, own_kernels=False)
    ropes = RopeTables(model.config, decoder.capacity, device)
    for index, branch in branches.items():
        plain = PackedBranch(branch, model.checkpoint, plain_backend, ropes)
        trial = _trial_of(plain, model, decoder.capacity)
        _compare(trial, own=_only(decoder, index), plain=BranchList([plain]), decoder=decoder)
        del plain
        memory.release()


def _branches_to_check(config: DecoderConfig, capacity: int) -> dict[int, Branch]:
    chosen = {}
    has_window = False
    for index, branch in enumerate(all_branches(config)):
        mixer = branch.mixer
        if isinstance(mixer, Experts) or mixer.recurrent:
            chosen[index] = branch
        elif isinstance(mixer, Attention) and 0 < mixer.window < capacity and not has_window:
            chosen[index] = branch
            has_window = True
    return chosen


def _only(decoder: Decoder, index: int) -> nn.Module:
    if isinstance(decoder.branches, FusedCpuDecoder):
        return decoder.branches.only(index)
    return BranchList([decoder.branches[index]])


def _trial_of(plain: PackedBranch, model: NativeModel, capacity: int) -> _Trial:
    def noise(tokens: int) -> Tensor:
        return torch.randn(tokens, model.config.hidden, generator=torch.Generator().manual_seed(0))

    mixer = plain.mixer
    if isinstance(mixer, Experts):
        aimed = noise(mixer.count * _TOKENS_PER_EXPERT) + _aims(mixer, model).repeat(_TOKENS_PER_EXPERT, 1)
        x = _as_stream(aimed, plain.backend)
        return _trial_of_experts(mixer.name, x, _gates(mixer, plain, x))
    if isinstance(mixer, Attention):
        name = f"the window of {mixer.name}"
        length = ring_positions(mixer.window, capacity) + _STEP_TOKENS
    else:
        assert isinstance(mixer, GatedDeltaNet | ShortConvolution)
        name = f"the state of {mixer.name}"
        length = _RECURRENT_PROMPT + _SINGLE_TOKENS + _LAST_CHUNK
    return _trial_of_state(name, _as_stream(noise(min(length, capacity)), plain.backend))


def _as_stream(x: Tensor, backend: Backend) -> Tensor:
    return (x * _STREAM_SCALE).to(backend.device, backend.activation_dtype)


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


def _aims(mixer: Experts, model: NativeModel) -> Tensor:
    """Return for each expert what to add to a token, so that its logit rises above the others'."""
    directions = dense(model.checkpoint[f"{mixer.router.name}.weight"]).float()
    if norm := mixer.input_norm:
        directions = directions * (dense(model.checkpoint[f"{norm.name}.weight"]).float() + norm.offset)
    return _AIM * nn.functional.normalize(directions - directions.mean(0), dim=1)


@torch.inference_mode()
def _gates(mixer: Experts, plain: PackedBranch, x: Tensor) -> Tensor:
    """Return the weight that each token gives each expert [tokens, experts]. It is 0 unless chosen."""
    parameters = plain.mixer_parameters
    logits = plain.product(mixer.router_proj)(plain.norm(x) if plain.norm else x, None)
    routes = reference.route(logits, parameters.routing, parameters.choice_bias)
    return torch.zeros(len(x), mixer.count).scatter(1, routes.ids.long().cpu(), routes.gates.cpu())


def _trial_of_experts(name: str, x: Tensor, gates: Tensor) -> _Trial:
    """Judge each expert by the few tokens that give it most weight, and of those by the best.

    A router's near tie can send a token elsewhere on the two sides, but a broken expert spoils all of its
    tokens. An expert is passed over if its router so avoids it that it gets too few.
    """
    top_gates, top_tokens = gates.topk(_JUDGING_TOKENS, dim=0)
    reached = top_gates[-1].nonzero().flatten().tolist()

    def summarize(by_row: Tensor) -> dict[str, Tensor]:
        best = by_row[top_tokens].amin(0)
        found = {f"{name}, on the tokens of expert {expert},": best[expert] for expert in reached}
        return found | {f"{name}, on single tokens,": by_row[len(x) :].amin()}

    # Single tokens take other kernels, so a few of the tokens run once more, each by itself.
    with_singles = torch.cat([x, x[:_SINGLE_TOKENS]])
    return _Trial(with_singles, [0, *range(len(x), len(with_singles) + 1)], summarize)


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
    x = trial.x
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
