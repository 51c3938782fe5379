# mypy: allow-untyped-defs
"""Triton kernels that draw a token from each row of logits, as `Sampler` in runtime/sampling.py does.

A token has the weight exp((logit - largest logit) / temperature). The draw is the first token at which the
cumulative weight reaches a uniform share of the total. The tokens are taken in the order of their ids, unless
top-k or top-p cuts them. Then they are ranked: from the largest logit down, and equal ones by id.

Ranking needs no sort. A 16-bit logit has 65,536 values, so a histogram with a bin for each is exact, and its
integer counts do not depend on the order in which programs run.

Either order is a list of entries: tokens, or else bins. It is cut into segments of `SIZE` entries, whose sums
are computed in parallel. A search then reads those sums, and one segment. Weights are summed in float64.

`draws` has a `Draw` of sampling_ops.py for each row. `CHUNKS` counts the runs of `SIZE` logits in a row, and
`SEGMENTS` is a power of two that is enough for both orders.
"""

import triton
import triton.language as tl

from qtool.kernels.gpu.ordering import follow_previous

_BINS = tl.constexpr(1 << 16)
_SIGN = tl.constexpr(1 << 15)

# These are the places of a `Draw`'s fields.
_CANDIDATES = tl.constexpr(0)
_TOP_K = tl.constexpr(1)
_TEMPERATURE = tl.constexpr(2)
_TOP_P = tl.constexpr(3)
_MIN_P = tl.constexpr(4)
_UNIFORM = tl.constexpr(5)
_DRAW_FIELDS = tl.constexpr(6)

# A segment has three sums: of its tokens, of their weights, and of those weights that min-p keeps.
_SUMS = tl.constexpr(3)


@triton.jit
def _float_field(draw, FIELD: tl.constexpr):
    return tl.load(draw + FIELD).to(tl.float64, bitcast=True)


@triton.jit
def _flip_positive(bits):
    """Turn a 16-bit float into its bin, or a bin into its float. The bins go from the largest value down."""
    return tl.where(bits < _SIGN, _SIGN - 1 - bits, bits)


@triton.jit
def _load_chunk(logits, draw, chunk, SIZE: tl.constexpr):
    """Return a chunk's ids, which of them may be drawn, and their logits as they are stored."""
    ids = chunk * SIZE + tl.arange(0, SIZE)
    is_candidate = ids < tl.load(draw + _CANDIDATES)
    return ids, is_candidate, tl.load(logits + ids, mask=is_candidate, other=0)


@triton.jit
def _load_maxima(maxima, CHUNKS: tl.constexpr, SEGMENTS: tl.constexpr):
    chunks = tl.arange(0, SEGMENTS)
    return tl.load(maxima + chunks, mask=chunks < CHUNKS, other=-float("inf"))


@triton.jit
def _value_of_bins(bins, logits):
    bits = _flip_positive(bins).to(tl.uint16)
    return bits.to(logits.dtype.element_ty, bitcast=True).to(tl.float32)


@triton.jit
def _weights(values, counts, largest, draw):
    """Return the weight of one token of each entry. An empty bin may stand for any value, even a NaN."""
    below_largest = tl.where(counts > 0, values, -float("inf")) - largest
    return tl.exp(below_largest / _float_field(draw, _TEMPERATURE).to(tl.float32))


@triton.jit
def _load_segment(logits, bin_counts, draw, segment, SIZE: tl.constexpr):
    """Return the logit of each entry of a segment, and how many tokens the entry stands for."""
    entries, is_candidate, stored = _load_chunk(logits, draw, segment, SIZE)
    values = stored.to(tl.float32)
    counts = is_candidate.to(tl.int32)
    if bin_counts is not None:  # noqa: SIM102  Only this condition is known as the kernel is compiled.
        if tl.load(draw + _TOP_K) > 0:
            values = _value_of_bins(entries, logits)
            counts = tl.load(bin_counts + entries, mask=entries < _BINS, other=0)
    return values, counts


@triton.jit
def scan_chunks(
    logits,
    draws,
    maxima,
    best_ids,
    histogram,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Find a chunk's largest logit and its id, and count its logits if they are to be ranked.

    The grid is (chunks, rows). A NaN counts as infinite.
    """
    follow_previous(DEPENDENT)
    chunk = tl.program_id(0)
    row = tl.program_id(1)
    draw = draws + row * _DRAW_FIELDS
    ids, is_candidate, stored = _load_chunk(logits + row * WIDTH, draw, chunk, SIZE)
    values = tl.where(is_candidate, stored.to(tl.float32), -float("inf"))
    values = tl.where(values == values, values, float("inf"))
    largest = tl.max(values)
    place = row * tl.num_programs(0) + chunk
    tl.store(maxima + place, largest)
    tl.store(best_ids + place, tl.min(tl.where(values == largest, ids, WIDTH)))

    if histogram is not None:  # noqa: SIM102
        if tl.load(draw + _TOP_K) > 0:
            bits = stored.to(tl.uint16, bitcast=True).to(tl.int32)
            bins = _flip_positive(tl.where(bits == _SIGN, 0, bits))  # The two zeros are equal.
            tl.atomic_add(histogram + row * _BINS + bins, 1, mask=is_candidate, sem="relaxed")


@triton.jit
def sum_segments(
    logits,
    draws,
    maxima,
    histogram,
    bin_counts,
    sums,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    CHUNKS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Store a segment's sums. The grid is (SEGMENTS, rows).

    The histogram's counts move to `bin_counts`, which leaves it empty for the next draw.
    """
    follow_previous(DEPENDENT)
    segment = tl.program_id(0)
    row = tl.program_id(1)
    draw = draws + row * _DRAW_FIELDS
    if _float_field(draw, _TEMPERATURE) == 0:
        return

    entries, is_candidate, stored = _load_chunk(logits + row * WIDTH, draw, segment, SIZE)
    values = stored.to(tl.float32)
    counts = is_candidate.to(tl.int32)
    if histogram is not None:  # noqa: SIM102
        if tl.load(draw + _TOP_K) > 0:
            is_bin = entries < _BINS
            bins = row * _BINS + entries
            taken = tl.atomic_xchg(
                histogram + bins, tl.full((SIZE,), 0, tl.int32), mask=is_bin, sem="relaxed"
            )
            values = _value_of_bins(entries, logits)
            counts = tl.where(is_bin, taken, 0)
            tl.store(bin_counts + bins, counts, mask=is_bin)

    largest = tl.max(_load_maxima(maxima + row * CHUNKS, CHUNKS, SEGMENTS))
    if tl.abs(largest) < float("inf"):
        weights = _weights(values, counts, largest, draw)
        masses = counts.to(tl.float64) * weights.to(tl.float64)
        is_kept = weights >= _float_field(draw, _MIN_P).to(tl.float32)
        target = sums + row * (_SUMS * SEGMENTS) + segment
        tl.store(target, tl.sum(counts).to(tl.float64))
        tl.store(target + SEGMENTS, tl.sum(masses))
        tl.store(target + 2 * SEGMENTS, tl.sum(tl.where(is_kept, masses, 0.0)))


@triton.jit
def _first_reaching(amounts, target, SIZE: tl.constexpr):
    """Return the index at which the running sum reaches the target. Its amount is never zero.

    Sums that were made in another order may put the target just beyond the end, which gives the last.
    """
    indices = tl.arange(0, SIZE)
    has_reached = (tl.cumsum(amounts, 0) >= target) & (amounts > 0)
    last = tl.max(tl.where(amounts > 0, indices, 0))
    return tl.min(tl.where(has_reached, indices, last))


@triton.jit
def _search(
    target,
    segment_amounts,
    segment_weights,
    least_weight,
    largest,
    logits,
    bin_counts,
    draw,
    BY_COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    SEGMENTS: tl.constexpr,
):
    """Find the token at which the count of the tokens, or else their weight, reaches the target.

    Return its entry, how many of that entry's tokens come up to and with it, and the weight up to and with
    it. A weight below `least_weight` counts as zero.
    """
    segment = _first_reaching(segment_amounts, target, SEGMENTS)
    is_earlier_segment = tl.arange(0, SEGMENTS) < segment
    target -= tl.sum(tl.where(is_earlier_segment, segment_amounts, 0.0))
    passed = tl.sum(tl.where(is_earlier_segment, segment_weights, 0.0))

    values, whole_counts = _load_segment(logits, bin_counts, draw, segment, SIZE)
    weights = _weights(values, whole_counts, largest, draw)
    weights = tl.where(weights >= least_weight, weights, 0.0).to(tl.float64)
    counts = whole_counts.to(tl.float64)
    amounts = counts if BY_COUNT else counts * weights
    place = _first_reaching(amounts, target, SIZE)
    places = tl.arange(0, SIZE)
    target -= tl.sum(tl.where(places < place, amounts, 0.0))
    passed += tl.sum(tl.where(places < place, counts * weights, 0.0))

    weight = tl.sum(tl.where(places == place, weights, 0.0))
    count = tl.sum(tl.where(places == place, counts, 0.0))
    taken = target if BY_COUNT else tl.ceil(target / weight)
    taken = tl.minimum(tl.maximum(taken, 1.0), count)
    return segment * SIZE + place, taken.to(tl.int32), passed + taken * weight


@triton.jit
def _find_equal(
    value, ordinal, maxima, logits, draw, WIDTH: tl.constexpr, SIZE: tl.constexpr, SEGMENTS: tl.constexpr
):
    """Among the tokens whose logit is `value`, return the id of number `ordinal`, which counts from 1."""
    chunks = tl.arange(0, SEGMENTS)
    token = tl.full((), WIDTH, tl.int32)
    chunk = tl.min(tl.where(maxima >= value, chunks, SEGMENTS))
    while chunk < SEGMENTS:
        ids, is_candidate, stored = _load_chunk(logits, draw, chunk, SIZE)
        is_equal = is_candidate & (stored.to(tl.float32) == value)
        ordinals = tl.cumsum(is_equal.to(tl.int32), 0)
        token = tl.min(tl.where(is_equal & (ordinals == ordinal), ids, WIDTH))
        ordinal -= tl.max(ordinals)
        chunk = tl.min(tl.where((maxima >= value) & (chunks > chunk), chunks, SEGMENTS))
        if ordinal <= 0:
            chunk = tl.full((), SEGMENTS, tl.int32)
    return token


@triton.jit
def _draw_by_weight(
    logits, draw, maxima, bin_counts, sums, WIDTH: tl.constexpr, SIZE: tl.constexpr, SEGMENTS: tl.constexpr
):
    """Top-k, top-p and min-p each keep a start of the ranking, so together they set one limit of weight."""
    segments = tl.arange(0, SEGMENTS)
    counts = tl.load(sums + segments)
    weights = tl.load(sums + SEGMENTS + segments)
    kept_weights = tl.load(sums + 2 * SEGMENTS + segments)
    largest = tl.max(maxima)
    top_k = tl.load(draw + _TOP_K)
    top_p = _float_field(draw, _TOP_P)

    limit = tl.sum(weights)
    if bin_counts is not None:  # noqa: SIM102
        if top_k > 0:
            if top_k < tl.load(draw + _CANDIDATES):
                target = top_k.to(tl.float64)
                limit = _search(
                    target, counts, weights, 0.0, largest, logits, bin_counts, draw, True, SIZE, SEGMENTS
                )[2]
            if top_p < 1:
                limit = _search(
                    top_p * limit,
                    weights,
                    weights,
                    0.0,
                    largest,
                    logits,
                    bin_counts,
                    draw,
                    False,
                    SIZE,
                    SEGMENTS,
                )[2]

    share = _float_field(draw, _UNIFORM) * tl.minimum(limit, tl.sum(kept_weights))
    min_p = _float_field(draw, _MIN_P).to(tl.float32)
    token, ordinal, _ = _search(
        share, kept_weights, kept_weights, min_p, largest, logits, bin_counts, draw, False, SIZE, SEGMENTS
    )
    if bin_counts is not None:  # noqa: SIM102
        if top_k > 0:
            value = _value_of_bins(token, logits)
            token = _find_equal(value, ordinal, maxima, logits, draw, WIDTH, SIZE, SEGMENTS)
    return token


@triton.jit
def choose(
    logits,
    draws,
    maxima,
    best_ids,
    bin_counts,
    sums,
    tokens,
    next_ids,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    CHUNKS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Draw one row's token. The grid is (rows,).

    If the largest logit is not finite, `tokens` gets -1. `next_ids` gets 0 then, since an embedding reads it.
    """
    follow_previous(DEPENDENT)
    row = tl.program_id(0)
    draw = draws + row * _DRAW_FIELDS
    if bin_counts is not None:
        bin_counts += row * _BINS
    row_maxima = _load_maxima(maxima + row * CHUNKS, CHUNKS, SEGMENTS)
    largest = tl.max(row_maxima)

    token = tl.full((), WIDTH, tl.int32)
    if tl.abs(largest) < float("inf"):
        if _float_field(draw, _TEMPERATURE) == 0:
            chunk = tl.min(tl.where(row_maxima == largest, tl.arange(0, SEGMENTS), SEGMENTS))
            token = tl.load(best_ids + row * CHUNKS + chunk)
        else:
            row_sums = sums + row * (_SUMS * SEGMENTS)
            token = _draw_by_weight(
                logits + row * WIDTH, draw, row_maxima, bin_counts, row_sums, WIDTH, SIZE, SEGMENTS
            )
    tl.store(tokens + row, tl.where(token < WIDTH, token, -1).to(tl.int64))
    tl.store(next_ids + row, tl.where(token < WIDTH, token, 0).to(tl.int64))
