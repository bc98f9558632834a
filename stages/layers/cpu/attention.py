"""Attention that reads the paged KV cache in place.

A vector holds several queries of one KV head: the heads of its group, for neighbouring tokens. So each key is read once
for all of them, no sum crosses lanes, and a token's result is the same whether it is decoded or prefilled.
"""

import math

from torch import Tensor

from .compiler import Compiled, inline
from .launch import Command, by_rows, empty, launch
from .maths import copy, exp
from .vectors import (
    LANES,
    VECTOR,
    Floats,
    Longs,
    add_rows,
    if_less,
    largest_row,
    load,
    prefetch,
    splats,
    store,
    zeros,
)

_KEYS = 8  # that are scored together
_HIDDEN = -1e30  # the score of a key that a query may not see


@inline
def _position(cache: Floats, table: Longs, block: int, stride: int, at: int) -> Floats:
    return cache + (table[at // block] * block + at % block) * stride


@Compiled
def _store(
    first: int,
    end: int,
    _: int,
    __: Floats,
    new: Floats,
    new_stride: int,
    cache: Floats,
    block: int,
    stride: int,
    tables: Longs,
    table_width: int,
    lines: Longs,
    line_width: int,
) -> None:
    for token in range(first, end):
        table, length = tables + lines[token * line_width] * table_width, lines[token * line_width + 1]
        copy(new + token * new_stride, _position(cache, table, block, stride, length - 1), stride)


@inline
def _mix(queries: Floats, mixed: Floats, ends: Floats, head: Floats, table: Longs, block: int, stride: int, dim: int, start: int, end: int, window: int) -> None:
    """Softmax as it goes, over the keys from `start` to `end`. `queries` and `mixed` are [dim, lanes].

    `ends` has each query's length of history, and then the numbers up to `_KEYS`.
    """
    zero, best, total = zeros(_KEYS, 1), zeros(1, 1) + _HIDDEN, zeros(1, 1)
    steps, oldest = splats(zero, ends + LANES, 1, _KEYS), load(ends) - float(window or end)
    at = start - start % block % _KEYS
    following = _position(head, table, block, stride, at)
    while at < end:
        keys, count = following, min(_KEYS, block - at % block, end - at)
        values, following = keys + stride // 2, _position(head, table, block, stride, min(at + count, end - 1))
        scores = zero
        for d in range(dim):
            prefetch(values + ((d & 7) * stride + (d & -16)))
            scores += splats(zero, keys + d, stride, count) * load(queries + d * LANES)
        places = if_less(steps, float(count), steps + float(at), -math.inf)
        seen = if_less(places, oldest, 0.0, if_less(places, load(ends), 1.0, 0.0))
        scores = if_less(0.0, seen, scores, _HIDDEN)
        largest = largest_row(scores)
        largest = if_less(best, largest, largest, best)
        shares, fade = exp(scores - largest) * seen, exp(best - largest)
        best, total = largest, add_rows(total * fade, shares)
        for d in range(dim):
            prefetch(following + ((d & 7) * stride + (d & -16)))
            own = mixed + d * LANES
            store(own, add_rows(load(own) * fade, shares * splats(zero, values + d, stride, count)))
        at += count
    inverse = 1.0 / total
    for d in range(dim):
        store(mixed + d * LANES, load(mixed + d * LANES) * inverse)


@Compiled
def _attend(
    first: int,
    end: int,
    kv_head: int,
    scratch: Floats,
    queries: Floats,
    query_stride: int,
    heads: int,
    group: int,
    dim: int,
    window: int,
    out: Floats,
    cache: Floats,
    block: int,
    stride: int,
    tables: Longs,
    table_width: int,
    lines: Longs,
    line_width: int,
) -> None:
    turned, mixed, ends = scratch, scratch + dim * LANES, scratch + 2 * dim * LANES
    factor = 1 / math.sqrt(dim)
    for step in range(_KEYS):
        ends[LANES + step] = step
    query = first * group  # counts the heads of the group, for each token
    while query < end * group:
        row, count, shortest, longest = lines[query // group * line_width], 0, 1 << 62, 0
        for d in range(2 * dim + 1):
            store(scratch + d * LANES, zeros(1, 1))
        while count < min(LANES, end * group - query) and lines[(query + count) // group * line_width] == row:
            token, head = divmod(query + count, group)
            length, source = lines[token * line_width + 1], queries + (token * query_stride + (kv_head * group + head) * dim)
            ends[count], shortest, longest = length, min(shortest, length), max(longest, length)
            for d in range(dim):
                turned[d * LANES + count] = source[d] * factor
            count += 1
        start = max(shortest - window, 0) if window else 0
        _mix(turned, mixed, ends, cache + kv_head * dim, tables + row * table_width, block, stride, dim, start, longest, window)
        for lane in range(count):
            token, head = divmod(query + lane, group)
            target = out + (token * heads + kv_head * group + head) * dim
            for d in range(dim):
                target[d] = mixed[d * LANES + lane]
        query += count


def paged_attention(
    queries: Tensor, keys_values: Tensor, cache: Tensor, tables: Tensor, lines: Tensor, window: int
) -> Tensor:
    """Stores each token's keys and values, and attends from [tokens, heads, dim] to [tokens, heads * dim].

    `cache` is [blocks, positions, 2 * kv_heads, dim]. `lines` has each token's row of `tables`, and the length of its
    history, itself included. A token sees its last `window` positions, or with 0 all.
    """
    (tokens, heads, dim), kv_heads, stride = queries.shape, cache.shape[2] // 2, cache.stride(1)
    places: dict[str, Tensor | int | None] = dict(cache=cache, block=cache.shape[1], stride=stride, tables=tables)
    places |= dict(table_width=tables.stride(0), lines=lines, line_width=lines.stride(0))
    out = empty(tokens, heads * dim)
    arguments = places | dict(queries=queries, query_stride=queries.stride(0), heads=heads, group=heads // kv_heads, dim=dim, window=window, out=out)
    launch(
        by_rows(_store, tokens, stride, new=keys_values, new_stride=keys_values.stride(0), **places),
        Command(_attend, tokens, LANES, kv_heads, (2 * dim + 2) * VECTOR, arguments),
    )
    return out
