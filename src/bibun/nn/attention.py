"""Attention. Heads stay where the projection put them: labels, not transposes, tell the contractions which is which."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.nn import init
from bibun.nn.activations import softmax
from bibun.nn.checks import expect_broadcast, expect_count, expect_fraction, expect_multiple, expect_shape, setting
from bibun.nn.dense import Linear, linear, new_parameter
from bibun.nn.dropping import dropout
from bibun.nn.module import Module
from bibun.nn.precision import at_least_float32
from bibun.nn.sliding import with_margins
from bibun.ops.contraction import contract
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.extrema import reduce_max
from bibun.ops.operands import array_operand, float_operand
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype, as_shape, reduce_sum, spread_to
from bibun.ops.sizes import broadcast_shapes
from bibun.ops.windows import Region, Walk, window

_LAYER = "MultiheadAttention"


@at_least_float32
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """`softmax(query @ key.T * scale + mask) @ value` over the last two axes.

    A boolean mask is True where a query may attend; a float mask is added. A query with no key left gets zeros.
    """
    name = "scaled_dot_product_attention"
    heads = ["heads"] * enable_gqa
    q = expect_shape(name, "a query", float_operand(query), (..., *heads, "queries", "features"))
    k = expect_shape(name, "a key", key, (..., *heads, "keys", q.shape[-1]))
    v = expect_shape(name, "a value", value, (..., *heads, k.shape[-2], "features"))
    if enable_gqa:
        k, v = (_shared_heads(name, x, q.shape[-3]) for x in (k, v))
    try:
        leading = broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    except ValueError:
        shapes = f"{q.shape}, {k.shape} and {v.shape}"
        raise ValueError(f"{name} expects the same leading axes in query, key and value, but got {shapes}.") from None
    q, k, v = (spread_to(x, leading + x.shape[-2:]) for x in (q, k, v))
    stack = string.ascii_uppercase[: len(leading)]
    scores = contract(q, k, labels=(stack + "qd", stack + "kd", stack + "qk"))
    scores = scores * (1 / math.sqrt(q.shape[-1]) if scale is None else setting(scale, scores))
    masks = [causal_mask(q.shape[-2], k.shape[-2], scores.dtype)] if is_causal else []
    if attn_mask is not None:
        mask = expect_broadcast(name, "an attn_mask", attn_mask, scores.shape)
        masks.append(_additive(name, mask, scores.dtype, true_hides=False))
    weights = dropout(_weights(scores, masks, may_empty=attn_mask is not None), dropout_p)
    return contract(weights, v, labels=(stack + "qk", stack + "kd", stack + "qd"))


def multi_head_attention_forward(
    query: Any,
    key: Any,
    value: Any,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Any,
    bias_k: Any,
    bias_v: Any,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Any,
    out_proj_bias: Any,
    training: bool = True,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    *,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    batch_first: bool = False,
) -> tuple[Value, Value]:
    """`MultiheadAttention` as a function. Here, as in PyTorch, a boolean mask is True where attention is forbidden."""
    width = embed_dim_to_check
    expect_multiple(_LAYER, "embed_dim", width, "num_heads", num_heads)
    separate = [q_proj_weight, k_proj_weight, v_proj_weight] if use_separate_proj_weight else None
    widths = [np.shape(weight)[-1] for weight in separate] if separate else [width] * 3
    inputs, time = _sequences(query, key, value, widths, batch_first)
    if separate is None and query is key is value:
        packed = linear(inputs[0], in_proj_weight, in_proj_bias)
        q, k, v = (_heads(packed, part * width, width, num_heads) for part in range(3))
    else:
        projections = map(linear, inputs, separate or _thirds(in_proj_weight), _thirds(in_proj_bias))
        q, k, v = (_heads(x, 0, width, num_heads) for x in projections)

    batch = q.shape[1 - time : 2 - time] if q.ndim == 4 else ()
    queries, keys = q.shape[time], k.shape[time]
    masks = _head_masks(attn_mask, key_padding_mask, (*batch, num_heads, queries, keys), q.dtype)
    may_empty = bool(masks)
    masks += [causal_mask(queries, keys, q.dtype)] if is_causal else []
    if (bias_k is None) != (bias_v is None):
        raise ValueError(f"{_LAYER} needs both bias_k and bias_v, or neither.")
    for extra_key, extra_value in [(bias_k, bias_v)] * (bias_k is not None) + [(None, None)] * add_zero_attn:
        k, v = _append(k, extra_key, time), _append(v, extra_value, time)
        masks = [with_margins(mask, [(0, 1)]) for mask in masks]

    n = "n" * len(batch)
    of_query, of_key = (f"{n}{step}hd" if time else f"{step}{n}hd" for step in "qk")
    weights = dropout(_head_weights(q, k, (of_query, of_key, n + "hqk"), masks, may_empty), dropout_p, training)
    mixed = contract(weights, v, labels=(n + "hqk", of_key, of_query))
    output = linear(as_shape(mixed, inputs[0].shape), out_proj_weight, out_proj_bias)
    if not need_weights:
        return output, None
    return output, weights.mean(axis=-3) if average_attn_weights else weights


@at_least_float32
def _head_weights(q: Value, k: Value, labels: tuple[str, ...], masks: Sequence[Value], may_empty: bool) -> Value:
    return _weights(contract(q, k, labels=labels) * (1 / math.sqrt(q.shape[-1])), masks, may_empty)


def _weights(scores: Value, masks: Sequence[Value], may_empty: bool) -> Value:
    """A softmax over the keys. If the masks may hide every key from a query, that query's weights are zeros."""
    if masks:
        scores = scores + functools.reduce(np.add, masks)
    if not may_empty:
        return softmax(scores, -1)
    last = (scores.ndim - 1,)
    peak = reduce_max(stop_gradient(scores), axes=last, keepdims=True)
    empty = peak == -np.inf
    powers = np.exp(scores - where(empty, 0, peak))
    return powers * (1 / (reduce_sum(powers, axes=last, keepdims=True) + empty))


def causal_mask(queries: int, keys: int, dtype: np.dtype) -> np.ndarray:
    return np.where(np.tri(queries, keys, dtype=bool), dtype.type(0), dtype.type(-np.inf))


def _additive(layer: str, mask: Value, dtype: np.dtype, true_hides: bool) -> Value:
    if mask.dtype.kind == "f":
        return as_dtype(mask, dtype)
    if mask.dtype.kind != "b":
        raise TypeError(f"{layer} expects a mask of booleans, or of floats to add, but got {mask.dtype}; use astype.")
    hidden, shown = np.array(-np.inf, dtype), np.zeros((), dtype)
    return where(mask, hidden, shown) if true_hides else where(mask, shown, hidden)


def _head_masks(attn_mask: Any, key_padding_mask: Any, shape: tuple[int, ...], dtype: np.dtype) -> list[Value]:
    """The masks, ready to add to scores of `shape`."""
    *batch, _, queries, keys = shape
    masks = []
    if attn_mask is not None:
        mask = expect_shape(_LAYER, "an attn_mask", attn_mask, (queries, keys), (math.prod(shape[:-2]), queries, keys))
        masks.append(mask if mask.ndim == 2 else as_shape(mask, shape))
    if key_padding_mask is not None:
        mask = expect_shape(_LAYER, "a key_padding_mask", key_padding_mask, (*batch, keys))
        masks.append(as_shape(mask, (*batch, 1, 1, keys)))
    return [_additive(_LAYER, mask, dtype, true_hides=True) for mask in masks]


def _shared_heads(layer: str, x: Value, heads: int) -> Value:
    """Repeat each head of a key or value for its group of query heads."""
    *leading, groups, steps, features = x.shape
    expect_multiple(layer, "the query's heads", heads, "those of the key and value", groups)
    repeated = spread_to(x[..., None, :, :], (*leading, groups, heads // groups, steps, features))
    return as_shape(repeated, (*leading, heads, steps, features))


def _sequences(query: Any, key: Any, value: Any, widths: Sequence[int], batch_first: bool) -> tuple[list[Value], int]:
    """The three inputs, checked, and their axis of time."""
    order = ("batch", "queries") if batch_first else ("queries", "batch")
    q = expect_shape(_LAYER, "a query", query, (*order, widths[0]), ("queries", widths[0]))
    time = int(batch_first and q.ndim == 3)
    k = expect_shape(_LAYER, "a key", key, (*q.shape[:time], "keys", *q.shape[time + 1 : -1], widths[1]))
    return [q, k, expect_shape(_LAYER, "a value", value, (*k.shape[:-1], widths[2]))], time


def _thirds(packed: Any) -> list[Value]:
    if packed is None:
        return [None] * 3
    packed = array_operand(packed)
    size = len(packed) // 3
    return [window(packed, region=Region.along(packed.shape, 0, part * size, size)) for part in range(3)]


def _heads(x: Value, start: int, width: int, heads: int) -> Value:
    """`width` features from `start` on, as (..., heads, features of a head)."""
    last, size = x.ndim - 1, width // heads
    walks = (*(Walk(axis, 1, x.shape[axis]) for axis in range(last)), Walk(last, size, heads), Walk(last, 1, size))
    return window(x, region=Region((*(0,) * last, start), walks))


def _append(x: Value, step: Any, time: int) -> Value:
    """Keys or values with one more step, the same in each sequence. None stands for zeros."""
    step = np.zeros((), x.dtype) if step is None else as_shape(array_operand(step), x.shape[-2:])
    return np.concatenate([x, spread_to(step, (*x.shape[:time], 1, *x.shape[time + 1 :]))], time)


class MultiheadAttention(Module):
    """Attention with several heads over (steps, batch, features), or (batch, steps, features) if `batch_first`."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        expect_multiple(_LAYER, "embed_dim", expect_count(_LAYER, "embed_dim", embed_dim), "num_heads", num_heads)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout = expect_fraction(_LAYER, "dropout", dropout)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        widths = [embed_dim if n is None else expect_count(_LAYER, "kdim and vdim", n) for n in (None, kdim, vdim)]
        packed = set(widths) == {embed_dim}
        self.in_proj_weight = new_parameter((3 * embed_dim, embed_dim), dtype, packed)
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            new_parameter((embed_dim, width), dtype, not packed) for width in widths
        )
        self.in_proj_bias = new_parameter((3 * embed_dim,), dtype, bias)
        self.bias_k, self.bias_v = (new_parameter((1, 1, embed_dim), dtype, add_bias_kv) for _ in range(2))
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype)
        for weight in [self.in_proj_weight] if packed else [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]:
            init.xavier_uniform_(weight)
        if bias:
            init.zeros_(self.out_proj.bias)
        if add_bias_kv:
            init.xavier_normal_(self.bias_k)
            init.xavier_normal_(self.bias_v)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Value, Value]:
        """The output, and the attention weights or None. A boolean mask is True where attention is forbidden."""
        return multi_head_attention_forward(
            *(query, key, value, self.embed_dim, self.num_heads),
            *(self.in_proj_weight, self.in_proj_bias, self.bias_k, self.bias_v, self.add_zero_attn, self.dropout),
            *(self.out_proj.weight, self.out_proj.bias, self.training, key_padding_mask, need_weights, attn_mask),
            *(self.in_proj_weight is None, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight),
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
            batch_first=self.batch_first,
        )
