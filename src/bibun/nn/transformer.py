"""The blocks of a transformer's encoder."""

import copy
from collections.abc import Callable
from typing import Any

from bibun.nn.activations import gelu, relu
from bibun.nn.attention import MultiheadAttention
from bibun.nn.checks import expect_choice, expect_count, expect_shape
from bibun.nn.containers import ModuleList
from bibun.nn.dense import Linear
from bibun.nn.dropping import Dropout
from bibun.nn.module import Module
from bibun.nn.normalization import LayerNorm
from bibun.ops.primitive import Value

_ACTIVATIONS: dict[str, Callable[[Any], Value]] = {"relu": relu, "gelu": gelu}


class TransformerEncoderLayer(Module):
    """Self-attention and then a two-layer network, each with a residual connection and a layer norm."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Any], Value] = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype)
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm_first = norm_first
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if not callable(activation):
            activation = _ACTIVATIONS[expect_choice(type(self).__name__, "an activation", activation, _ACTIVATIONS)]
        self.activation = activation

    def forward(
        self, src: Any, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
    ) -> Value:
        """A boolean mask is True where attention is forbidden. `is_causal` needs no mask."""

        def attend(x: Value) -> Value:
            y, _ = self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)
            return self.dropout1(y)

        def feed_forward(x: Value) -> Value:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        order = ("batch", "steps") if self.self_attn.batch_first else ("steps", "batch")
        width = self.self_attn.embed_dim
        x = expect_shape(type(self).__name__, "input", src, (*order, width), ("steps", width))
        for block, norm in ((attend, self.norm1), (feed_forward, self.norm2)):
            x = x + block(norm(x)) if self.norm_first else norm(x + block(x))
        return x


class TransformerEncoder(Module):
    """`num_layers` copies of a layer, and then `norm` if there is one. As in PyTorch, the copies start alike."""

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__()
        self.num_layers = expect_count("TransformerEncoder", "num_layers", num_layers)
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.norm = norm

    def forward(
        self, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
    ) -> Value:
        for layer in self.layers:
            src = layer(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
        return src if self.norm is None else self.norm(src)
