"""Attention for steps of up to 16 tokens, which takes one launch, against plain torch."""

import pytest
import torch

from qtool.kernels import reference
from qtool.kernels.gpu import attention_ops, ops, optimizations
from qtool.kernels.gpu.launch import new_arrivals, recording
from qtool.kernels.interface import AttentionExtras
from tests.helpers import gpu
from tests.helpers.gpu import DEVICE, distance
from tests.helpers.kernel_cases import CPU, EPS

pytestmark = [pytest.mark.gpu_offline, pytest.mark.usefixtures("seed")]
CAPACITY = 160
PADDING = -1


@pytest.fixture(autouse=True)
def splits_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(attention_ops, "multiprocessors_to_fill", lambda device: 132)


def on_device(value):
    if isinstance(value, AttentionExtras):
        return value._replace(sinks=on_device(value.sinks))
    return value.to(DEVICE) if isinstance(value, torch.Tensor) else value


class Sequences:
    """Slot i holds `lengths[i]` positions of noise, in the GPU's cache and in plain torch's.

    The rest of the GPU's cache is NaN.
    """

    def __init__(self, lengths, *, heads=2, kv_heads=1, dim=16, rows=CAPACITY, **settings):
        self.lengths = list(lengths)
        angles = torch.randn(CAPACITY, dim // 2)
        self.settings = {
            "rope": torch.cat([angles.cos(), angles.sin()], 1),
            "q_norm": None,
            "k_norm": None,
            "heads": heads,
            "kv_heads": kv_heads,
            "window": 0,
            "eps": EPS,
        } | settings
        extras = settings.get("extras", AttentionExtras())
        self.width = dim * (heads * (1 + extras.gated) + (0 if extras.borrows else 2 * kv_heads))
        self.plain = torch.randn(len(lengths), 2, kv_heads, CAPACITY, dim)
        cache = torch.full((len(lengths), 2, kv_heads, rows, dim), torch.nan)
        for slot, length in enumerate(lengths):
            kept = torch.arange(max(length - rows, 0), length)
            cache[slot][:, :, kept % rows] = self.plain[slot][:, :, kept]
        self.cache = cache.to(DEVICE)
        self.arrivals = new_arrivals(DEVICE)

    def attend(self, qkv, positions, slots):
        """`positions` has a list for each sequence."""
        return ops.attention(
            qkv.to(DEVICE),
            torch.tensor([position for own in positions for position in own], device=DEVICE),
            cache=self.cache,
            sequence_starts=torch.tensor([0, *map(len, positions)], device=DEVICE).cumsum(0),
            slots=torch.tensor(slots, device=DEVICE),
            arrivals=self.arrivals,
            **{name: on_device(value) for name, value in self.settings.items()},
        ).cpu()

    def check_step(self, *sequences):
        """Each sequence is a slot, its count of real tokens, and its count of padding."""
        positions = [
            [*range(self.lengths[slot], self.lengths[slot] + real), *[PADDING] * padding]
            for slot, real, padding in sequences
        ]
        counts = [len(own) for own in positions]
        qkv = 2 * torch.randn(sum(counts), self.width)
        found = self.attend(qkv, positions, [slot for slot, _, _ in sequences])
        assert found.isfinite().all()
        assert self.arrivals is None or not self.arrivals.any()

        for (slot, real, _), rows, outputs in zip(
            sequences, qkv.split(counts), found.split(counts), strict=True
        ):
            if real:
                own = torch.arange(self.lengths[slot], self.lengths[slot] + real, device=CPU)
                right = reference.attention(rows[:real], own, cache=self.plain[slot], **self.settings)
                assert distance(outputs[:real], right) < 2e-5
                self.lengths[slot] += real


@pytest.mark.parametrize(
    "switched_off, kernels",
    [
        ((), ["attend"]),
        (("fused-rope",), ["rotate_and_store", "attend"]),
        (("fused-merge",), ["attend", "merge"]),
        (("fused-rope", "fused-merge"), ["rotate_and_store", "attend", "merge"]),
    ],
)
def test_each_switch_costs_a_launch_and_changes_no_result(switched_off, kernels):
    sequences = Sequences([129])
    with optimizations.disabled(*switched_off):
        sequences.check_step((0, 3, 0))
        sequences.check_step((0, 1, 0))  # This reads what the first has stored.
        for tokens in (1, 16):
            with recording() as launches:
                sequences.attend(torch.ones(tokens, sequences.width), [range(tokens)], [0])
            assert [launch.kernel.removeprefix("attention.") for launch in launches] == kernels


@pytest.mark.parametrize("backward", [False, True])
def test_tokens_in_other_tiles_see_each_others_keys_in_any_order_of_programs(monkeypatch, backward):
    """With three heads, a token's rows straddle two tiles. The new keys cross the end of a split."""
    if backward:
        gpu.run_programs_backward(monkeypatch)
    sequences = Sequences([70], heads=3)
    sequences.check_step((0, 16, 0))
    sequences.check_step((0, 1, 0))


@pytest.mark.parametrize("backward", [False, True])
def test_a_step_overwrites_no_row_of_a_ring_that_it_still_reads(monkeypatch, backward):
    """The ring just holds the window and the step, and the second tile's window has only new keys."""
    if backward:
        gpu.run_programs_backward(monkeypatch)
    sequences = Sequences([65], window=5, rows=16)
    sequences.check_step((0, 12, 0))
    sequences.check_step((0, 1, 0))


def test_sequences_of_unlike_lengths_share_a_step_with_padding():
    """The last sequence is all padding, and names a slot that another writes."""
    sequences = Sequences([0, 9, 130, 3], heads=4, kv_heads=2)
    sequences.check_step((2, 2, 0), (0, 1, 0), (3, 2, 9), (2, 0, 2))
    assert [int(slot[0, 0, :, 0].isfinite().sum()) for slot in sequences.cache] == [1, 9, 132, 5]


def test_more_splits_than_are_merged_at_once():
    """Heads of 512 are merged four splits at a time."""
    sequences = Sequences([150], heads=1, dim=512)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_ops, "_LEAST_KEYS_PER_SPLIT", 32)
        sequences.check_step((0, 1, 0))


@pytest.mark.parametrize(
    "extras",
    [
        AttentionExtras(gated=True, sinks=torch.tensor([6.0, 9.0]), query_growth=(0.5, 7)),
        AttentionExtras(wide_norms=True, value_norm=True),
        AttentionExtras(borrows=True),
    ],
    ids=["gate, sinks and growth", "wide norms and value norm", "borrowed cache"],
)
def test_extras_hold_across_splits(extras):
    sequences = Sequences(
        [100],
        dim=12,
        window=90,
        softcap=20.0,
        q_norm=1 + torch.rand(24 if extras.wide_norms else 12),
        k_norm=None if extras.borrows else 1 + torch.rand(12),
        extras=extras,
    )
    if extras.borrows:  # The lender has stored this step's keys.
        sequences.lengths[0] -= 3
    sequences.check_step((0, 3, 1))
