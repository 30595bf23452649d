"""A program takes a block of queries and of channels, and walks along the table's columns.

Channels come in groups of four, which share a gate, so a block is (queries, groups, 4). Sums are
float32 whatever the features are.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count", "width"])
def find_kernel_points(
    points,
    neighbors,
    kernel_points,
    nearest,
    strengths,
    count,
    width,
    extent,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    query = entry // width
    support = tl.load(neighbors + entry, query < count, -1).to(tl.int64)
    real = (support >= 0) & (support < count)
    there, here = points + 3 * support, points + 3 * query
    x = tl.load(there, real, 0.0) - tl.load(here, real, 0.0)
    y = tl.load(there + 1, real, 0.0) - tl.load(here + 1, real, 0.0)
    z = tl.load(there + 2, real, 0.0) - tl.load(here + 2, real, 0.0)
    best, winner = tl.full((BLOCK,), float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for k in range(K):
        dx = x - tl.load(kernel_points + 3 * k)
        dy = y - tl.load(kernel_points + 3 * k + 1)
        dz = z - tl.load(kernel_points + 3 * k + 2)
        squared = dx * dx + dy * dy + dz * dz
        winner = tl.where(squared < best, k, winner)
        best = tl.minimum(squared, best)
    strength = tl.maximum(1 - tl.sqrt(best) / extent, 0.0)
    tl.store(nearest + entry, tl.where(real, winner, 0), query < count)
    tl.store(strengths + entry, tl.where(real, strength, 0.0), query < count)


@triton.jit
def _block(BLOCK_Q: tl.constexpr, BLOCK_G: tl.constexpr):
    query = tl.program_id(0).to(tl.int64) * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None, None]
    group = tl.program_id(1) * BLOCK_G + tl.arange(0, BLOCK_G)[None, :, None]
    return query, group, 4 * group + tl.arange(0, 4)[None, None, :]


@triton.jit
def _entry(neighbors, nearest, strengths, entry, inside):
    """Padding has no strength, so `real` guards every read of a support."""
    strength = tl.load(strengths + entry, inside, 0.0)
    real = strength > 0
    support = tl.load(neighbors + entry, real, 0).to(tl.int64)
    return support, tl.load(nearest + entry, real, 0).to(tl.int64), strength, real


@triton.jit
def _gate(logits, scale, shift, moments, row, k, group, real, G: tl.constexpr):
    """The gate, and what its gradients need. `row` numbers the pair of a query and a k."""
    used = real & (group < G)
    logit = tl.load(logits + row * G + group, used, 0.0).to(tl.float32)
    centred = logit - tl.load(moments + 2 * row, real, 0.0).to(tl.float32)
    inverse = tl.load(moments + 2 * row + 1, real, 0.0).to(tl.float32)
    factor = tl.load(scale + k * G + group, used, 0.0).to(tl.float32)
    offset = tl.load(shift + k * G + group, used, 0.0).to(tl.float32)
    return tl.sigmoid(centred * inverse * factor + offset), centred, inverse, factor


@triton.jit(do_not_specialize=["count", "width"])
def sum_neighbors(
    x,
    weights,
    logits,
    scale,
    shift,
    moments,
    neighbors,
    nearest,
    strengths,
    out,
    count,
    width,
    K: tl.constexpr,
    C: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_G: tl.constexpr,
):
    query, group, c = _block(BLOCK_Q, BLOCK_G)
    total = tl.zeros((BLOCK_Q, BLOCK_G, 4), tl.float32)
    column = 0
    while column < width:
        entry = query * width + column
        support, k, strength, real = _entry(neighbors, nearest, strengths, entry, query < count)
        values = tl.load(x + support * C + c, real & (c < C), 0.0).to(tl.float32)
        terms = values * tl.load(weights + k * C + c, real & (c < C), 0.0).to(tl.float32)
        if GATED:
            gate, _centred, _inverse, _factor = _gate(
                logits, scale, shift, moments, query * K + k, k, group, real, C // 4
            )
            terms *= gate
        total += terms * strength
        column += 1
    tl.store(out + query * C + c, total, (query < count) & (c < C))


@triton.jit(do_not_specialize=["count", "width"])
def spread_to_neighbors(
    x,
    weights,
    logits,
    scale,
    shift,
    moments,
    neighbors,
    nearest,
    strengths,
    grad,
    grad_x,
    grad_weights,
    grad_logits,
    grad_scale,
    grad_shift,
    grad_moments,
    count,
    width,
    K: tl.constexpr,
    C: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_G: tl.constexpr,
    COPIES: tl.constexpr,
):
    """Every query adds to the same few weights, so their gradients are spread over `COPIES`."""
    query, group, c = _block(BLOCK_Q, BLOCK_G)
    given = tl.load(grad + query * C + c, (query < count) & (c < C), 0.0).to(tl.float32)
    column = 0
    while column < width:
        entry = query * width + column
        support, k, strength, real = _entry(neighbors, nearest, strengths, entry, query < count)
        used, own = real & (c < C), query % COPIES * K + k
        values = tl.load(x + support * C + c, used, 0.0).to(tl.float32)
        weight = tl.load(weights + k * C + c, used, 0.0).to(tl.float32)
        scaled = given * strength
        if GATED:
            row, gates = query * K + k, real & (group < C // 4)
            gate, centred, inverse, factor = _gate(
                logits, scale, shift, moments, row, k, group, real, C // 4
            )
            scaled *= gate
            of_sum = tl.sum(scaled * values * weight, axis=2, keep_dims=True) * (1 - gate)
            of_normalized = of_sum * factor
            place = own * (C // 4) + group
            tl.atomic_add(grad_shift + place, of_sum, gates, sem="relaxed")
            tl.atomic_add(grad_scale + place, of_sum * centred * inverse, gates, sem="relaxed")
            of_logit = of_normalized * inverse
            tl.atomic_add(grad_logits + row * (C // 4) + group, of_logit, gates, sem="relaxed")
            of_mean = -tl.sum(of_logit, axis=1, keep_dims=True)
            of_inverse = tl.sum(of_normalized * centred, axis=1, keep_dims=True)
            tl.atomic_add(grad_moments + 2 * row, of_mean, real, sem="relaxed")
            tl.atomic_add(grad_moments + 2 * row + 1, of_inverse, real, sem="relaxed")
        tl.atomic_add(grad_x + support * C + c, scaled * weight, used, sem="relaxed")
        tl.atomic_add(grad_weights + own * C + c, scaled * values, used, sem="relaxed")
        column += 1
