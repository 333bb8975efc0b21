"""GPT-2 (Radford and others), with the settings, keys and weight layouts of transformers' `GPT2LMHeadModel`."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bibun import nn
from bibun.autodiff.variable import Parameter
from bibun.compilation import compile
from bibun.models.sampling import Sampler
from bibun.models.weights import Source, expect_depth, read_config, require_settings, with_weights
from bibun.nn.checks import expect_choice, expect_count, expect_multiple, expect_shape, integers
from bibun.nn.functional import scaled_dot_product_attention
from bibun.ops.elementwise import stop_gradient
from bibun.ops.gathering import check_index
from bibun.ops.levels import no_grad
from bibun.ops.primitive import Value

_APPROXIMATIONS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu": "none"}


@dataclasses.dataclass(frozen=True)
class GPT2Config:
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    resid_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True
    eos_token_id: int | None = None


class Cache(NamedTuple):
    """Each layer's keys and values so far. Its shapes stay the same as it fills, so one compilation serves it all."""

    keys: list[Value]
    """Of shape (capacity, batch, heads, features), like the values."""
    values: list[Value]
    length: Value
    """A 0-d array: how many tokens it holds."""


class Projection(nn.Module):
    """A linear layer whose weight has shape (in, out), as in GPT-2's files."""

    def __init__(self, inputs: int, outputs: int, deviation: float) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.weight = nn.init.normal_(Parameter(np.zeros((inputs, outputs), np.float32)), 0, deviation)
        self.bias = Parameter(np.zeros(outputs, np.float32))

    def forward(self, x: Value) -> Value:
        return x @ self.weight + self.bias


def _residual_projection(inputs: int, config: GPT2Config) -> Projection:
    # Each block adds two terms to the residual stream, whose size should not grow with depth.
    return Projection(inputs, config.n_embd, config.initializer_range / math.sqrt(2 * config.n_layer))


class Attention(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.heads, self.dropout = config.n_head, config.attn_pdrop
        self.c_attn = Projection(config.n_embd, 3 * config.n_embd, config.initializer_range)
        self.c_proj = _residual_projection(config.n_embd, config)
        self.resid_dropout = nn.Dropout(config.resid_pdrop)

    def forward(self, x: Value, positions: Value, stored: tuple[Value, Value] | None) -> Value:
        batch, length, width = x.shape
        packed = self.c_attn(x).reshape(batch, length, 3, self.heads, width // self.heads)
        query, key, value = (packed[:, :, part].transpose(0, 2, 1, 3) for part in range(3))
        mask = None
        if stored is not None:
            for store, new in zip(stored, (key, value), strict=True):
                store[positions] = stop_gradient(new).transpose(2, 0, 1, 3)
            key, value = (store.transpose(1, 2, 0, 3) for store in stored)
            mask = np.arange(len(stored[0])) <= positions[:, None]
        dropout = self.dropout if self.training else 0.0
        attended = scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=mask is None)
        return self.resid_dropout(self.c_proj(attended.transpose(0, 2, 1, 3).reshape(x.shape)))


class FeedForward(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        inner = config.n_inner or 4 * config.n_embd
        self.c_fc = Projection(config.n_embd, inner, config.initializer_range)
        self.act = nn.GELU(_APPROXIMATIONS[config.activation_function])
        self.c_proj = _residual_projection(inner, config)
        self.dropout = nn.Dropout(config.resid_pdrop)

    def forward(self, x: Value) -> Value:
        return self.dropout(self.c_proj(self.act(self.c_fc(x))))


class Block(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon), Attention(config)
        self.ln_2, self.mlp = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon), FeedForward(config)

    def forward(self, x: Value, positions: Value, stored: tuple[Value, Value] | None) -> Value:
        x = x + self.attn(self.ln_1(x), positions, stored)
        return x + self.mlp(self.ln_2(x))


class Transformer(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        with nn.init.skipped():
            self.wte = nn.Embedding(config.vocab_size, config.n_embd)
            self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        for table in (self.wte, self.wpe):
            nn.init.normal_(table.weight, 0, config.initializer_range)
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = [Block(config) for _ in range(config.n_layer)]
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, input_ids: Any, cache: Cache | None = None) -> Value:
        batch = "batch" if cache is None else cache.keys[0].shape[1]
        tokens = integers("GPT2", "input_ids", expect_shape("GPT2", "input_ids", input_ids, (batch, "length")))
        length, limit = tokens.shape[1], self.wpe.num_embeddings
        if not 0 < length <= limit:
            raise ValueError(f"GPT2 takes from 1 to {limit} tokens (n_positions), but got {length}.")
        positions = np.arange(length)
        if cache is not None:
            message = "the cache holds {size} tokens, and has no place for position {index}; make a larger one."
            positions = check_index(cache.length + positions, size=len(cache.keys[0]), wrap=False, message=message)
        x = self.drop(self.wte(tokens) + self.wpe(positions))
        for index, block in enumerate(self.h):
            x = block(x, positions, None if cache is None else (cache.keys[index], cache.values[index]))
        if cache is not None:
            cache.length[...] = cache.length + length
        return self.ln_f(x)


class GPT2(nn.Module):
    """A language model. The settings are a `GPT2Config`, or its fields as keywords."""

    def __init__(self, config: GPT2Config | None = None, **settings: Any) -> None:
        super().__init__()
        self.config = config = dataclasses.replace(config or GPT2Config(), **settings)
        expect_count("GPT2", "n_layer", config.n_layer)
        expect_multiple("GPT2", "n_embd", config.n_embd, "n_head", config.n_head)
        expect_choice("GPT2", "an activation_function", config.activation_function, _APPROXIMATIONS)
        self._compiled_next_logits = compile(_next_logits)  # One for each model, so that its code goes when it does.
        self.transformer = Transformer(config)
        with nn.init.skipped():
            self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.transformer.wte.weight
        else:
            nn.init.normal_(self.lm_head.weight, 0, config.initializer_range)

    @classmethod
    def from_pretrained(cls, source: Source, revision: str | None = None) -> "GPT2":
        """The model in a folder or on the Hugging Face hub, in evaluation mode."""
        found = read_config(source, revision)
        require_settings(found, model_type="gpt2", scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        settings = {field.name: found[field.name] for field in dataclasses.fields(GPT2Config) if field.name in found}
        expect_depth(settings.get("n_layer", 0))
        return with_weights(lambda: cls(**settings), source, revision)

    def forward(self, input_ids: Any, cache: Cache | None = None) -> Value:
        """Logits of shape (batch, length, vocab_size). With a cache, the tokens follow those in it and join them."""
        if cache is None:
            return self.lm_head(self.transformer(input_ids))
        with no_grad():  # A cache holds values alone, so a gradient would miss every path through it.
            return self.lm_head(self.transformer(input_ids, cache))

    def new_cache(self, batch_size: int = 1, capacity: int | None = None) -> Cache:
        config, dtype = self.config, self.lm_head.weight.dtype
        shape = (capacity or config.n_positions, batch_size, config.n_head, config.n_embd // config.n_head)
        keys, values = ([np.zeros(shape, dtype) for _ in self.transformer.h] for _ in range(2))
        return Cache(keys, values, np.zeros((), np.int64))

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int = 20,
        *,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        eos_token_id: int | None = None,
    ) -> np.ndarray:
        """The prompts, of one length, followed by new tokens: the likeliest, or with `do_sample` draws by `bb.random`.

        A row that reaches `eos_token_id`, by default the config's, is padded with it until all rows have.
        """
        choose = Sampler(do_sample, temperature, top_k, top_p)
        prompt = expect_shape("GPT2", "input_ids", input_ids, ("batch", "length"), ("length",))
        columns = [np.atleast_2d(integers("GPT2", "input_ids", prompt)).astype(np.int64)]
        batch, length = columns[0].shape
        total, limit = length + expect_count("GPT2", "max_new_tokens", max_new_tokens, 0), self.config.n_positions
        if total > limit:
            raise ValueError(
                f"{length} tokens and {max_new_tokens} new ones exceed the model's {limit} positions; "
                "generate in parts, each prompted with the end of the one before."
            )
        # A few capacities serve all lengths, so that later calls find their code compiled.
        cache = self.new_cache(batch, min(max(1 << (total - 1).bit_length(), 64), limit))
        end = self.config.eos_token_id if eos_token_id is None else eos_token_id
        finished = np.zeros(batch, bool)
        modes = [(module, module.training) for module in self.modules()]
        try:
            self.eval()
            while len(columns) <= max_new_tokens and not finished.all():
                # Prompts come in every length, so they run eagerly.
                read = _next_logits if len(columns) == 1 else self._compiled_next_logits
                tokens = choose(read(self, columns[-1], cache))
                if end is not None:
                    tokens[finished] = end
                    finished = tokens == end
                columns.append(tokens[:, None])
        finally:
            for module, training in modes:
                module.training = training
        return np.concatenate(columns, axis=1).reshape(*prompt.shape[:-1], length + len(columns) - 1)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """This takes published files too, which may lack the prefix and the tied head, and may hold causal masks."""
        if isinstance(state_dict, Mapping):
            state_dict = {
                re.sub(r"^(?=(wte|wpe|h|ln_f)\.)", "transformer.", key): value
                for key, value in state_dict.items()
                if not key.endswith((".attn.bias", ".attn.masked_bias"))
            }
            tied = ("transformer.wte.weight", "lm_head.weight")
            tables = [state_dict[key] for key in tied if key in state_dict]
            if tables and self.lm_head.weight is self.transformer.wte.weight:
                state_dict = dict.fromkeys(tied, tables[0]) | state_dict
        return super().load_state_dict(state_dict, strict)


def _next_logits(model: GPT2, tokens: Value, cache: Cache) -> Value:
    with no_grad():
        return stop_gradient(model.lm_head(model.transformer(tokens, cache)[:, -1]))
