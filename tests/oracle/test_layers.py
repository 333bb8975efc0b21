"""Each layer against PyTorch, over seeded random configurations."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle.layer_comparison import RUNS, Case, Constant, compare, flag, function, layer, pick, sizes
from scipy.stats import ks_2samp

import bibun as bb
from bibun import distributions, nn, optim

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def maybe_batch(rng):
    return pick(rng, (), (1,), (2,), (3,))


def linear(rng):
    inputs, outputs = sizes(rng, 1, 20, 2)
    shape = (*sizes(rng, 1, 4, rng.integers(4)), inputs)
    return Case(layer("Linear", inputs, outputs, bias=flag(rng)), [rng.normal(size=shape)])


def embedding(rng):
    rows, width = sizes(rng, 2, 9, 2)
    index = rng.integers(rows, size=sizes(rng, 1, 5, rng.integers(1, 4)))
    return Case(layer("Embedding", rows, width, padding_idx=pick(rng, None, 0, -1)), [index])


def rearranging(rng):
    make = pick(rng, layer("Flatten"), layer("Flatten", 0, 1), layer("Unflatten", 2, (2, -1)), layer("Identity"))
    return Case(make, [rng.normal(size=(2, 3, 4, 5))])


def activations(rng):
    makers = [
        *map(layer, ["ReLU", "Sigmoid", "Tanh", "SiLU", "GELU", "LogSigmoid", "Mish", "Hardswish"]),
        layer("Hardtanh", -0.5, 2.0),
        layer("GELU", "tanh"),
        layer("LeakyReLU", rng.uniform(0, 2)),
        layer("ELU", rng.uniform(0.5, 2)),
        layer("Softplus", rng.uniform(0.5, 3), pick(rng, 20.0, 2.0)),
        layer("Softmax", pick(rng, 0, 1, -1)),
        layer("LogSoftmax", pick(rng, 0, 1, -1)),
    ]

    def make(library):
        class Each(library.ModuleList):
            def forward(self, x):
                return tuple(activation(x) for activation in self)

        return Each([each(library) for each in makers])

    return Case(make, [rng.normal(0, pick(rng, 1, 10), sizes(rng, 1, 9, 3))])


def convolution(rng, axes=None):
    axes = axes or pick(rng, 1, 3)
    groups, inputs, outputs = sizes(rng, 1, 3, 3)
    padding = pick(rng, sizes(rng, 0, 2, axes), sizes(rng, 0, 2, axes), 1, "same", "valid")
    make = layer(
        f"Conv{axes}d",
        inputs * groups,
        outputs * groups,
        sizes(rng, 1, 4, axes),
        stride=1 if padding == "same" else sizes(rng, 1, 3, axes),
        padding=padding,
        dilation=sizes(rng, 1, 2, axes),
        groups=groups,
        bias=flag(rng),
        padding_mode=pick(rng, "zeros", "zeros", "zeros", "reflect", "replicate", "circular"),
    )
    return Case(make, [rng.normal(size=(*maybe_batch(rng), inputs * groups, *sizes(rng, 7, 10, axes)))])


def convolution_2d(rng):
    return convolution(rng, 2)


def transposed_convolution(rng):
    axes = pick(rng, 1, 2, 2)
    groups, inputs, outputs = sizes(rng, 1, 3, 3)
    stride = sizes(rng, 1, 3, axes)
    make = layer(
        f"ConvTranspose{axes}d",
        inputs * groups,
        outputs * groups,
        sizes(rng, 1, 4, axes),
        stride=stride,
        padding=sizes(rng, 0, 2, axes),
        output_padding=tuple(int(rng.integers(step)) for step in stride),
        dilation=sizes(rng, 1, 2, axes),
        groups=groups,
        bias=flag(rng),
    )
    return Case(make, [rng.normal(size=(*maybe_batch(rng), inputs * groups, *sizes(rng, 5, 7, axes)))])


def padding(rng):
    mode = pick(rng, "constant", "constant", "reflect", "replicate", "circular")
    constant = mode == "constant"
    make = function("pad", pad=sizes(rng, -2 * constant, 3, 4), mode=mode, value=1.5 if constant else None)
    return Case(make, [rng.normal(size=(2, 3, 5, 6))])


def pooling(rng, kind, axes, **options):
    kernel = sizes(rng, 1, 4, axes)
    make = layer(
        f"{kind}Pool{axes}d",
        kernel,
        stride=pick(rng, None, sizes(rng, 1, 3, axes)),
        padding=tuple(int(rng.integers(n // 2 + 1)) for n in kernel),
        ceil_mode=flag(rng),
        **options,
    )
    return Case(make, [rng.normal(size=(*maybe_batch(rng), 2, *sizes(rng, 7, 11, axes)))])


def max_pooling(rng):
    axes = pick(rng, 1, 2, 2)
    return pooling(rng, "Max", axes, dilation=sizes(rng, 1, 2, axes))


def average_pooling(rng):
    options = pick(rng, None, {}, {}, {"divisor_override": 3})
    return pooling(rng, "Avg", 1 if options is None else 2, count_include_pad=flag(rng), **options or {})


def adaptive_pooling(rng):
    size = pick(rng, 1, 2, (None, 3), sizes(rng, 1, 9, 2), 5)
    axes = 1 if size == 5 else 2
    shape = pick(rng, (6,) * axes, sizes(rng, 3, 11, axes))
    return Case(layer(f"AdaptiveAvgPool{axes}d", size), [rng.normal(size=(*maybe_batch(rng), 2, *shape))])


def batch_norm(rng):
    spatial = int(rng.integers(4))
    shape = sizes(rng, 3, 5, 2 + spatial)
    options = {"momentum": pick(rng, 0.1, 0.4, None), "affine": flag(rng), "track_running_stats": rng.random() < 0.8}
    make = layer(f"BatchNorm{max(spatial, 1)}d", shape[1], eps=pick(rng, 1e-5, 0.1), **options)
    return Case(make, [rng.normal(2, 3, shape)])


def layer_norm(rng):
    shape = sizes(rng, 3, 9, rng.integers(1, 3))
    make = pick(
        rng,
        layer("LayerNorm", shape, pick(rng, 1e-5, 0.1), flag(rng), flag(rng)),
        layer("RMSNorm", shape, pick(rng, None, 0.1), flag(rng)),
    )
    return Case(make, [rng.normal(2, 3, (*sizes(rng, 1, 4, rng.integers(3)), *shape))])


def group_norm(rng):
    groups, members = sizes(rng, 1, 3, 1)[0], pick(rng, 3, 4)
    shape = (pick(rng, 2, 3), groups * members, *sizes(rng, 1, 4, rng.integers(3)))
    return Case(layer("GroupNorm", groups, groups * members, affine=flag(rng)), [rng.normal(2, 3, shape)])


def recurrent(rng, name, **options):
    (inputs, steps), hidden, depth = sizes(rng, 1, 6, 2), pick(rng, 3, 8, 11), pick(rng, 1, 2)
    batch, first, both = maybe_batch(rng), flag(rng), flag(rng)
    make = layer(name, inputs, hidden, depth, bias=flag(rng), batch_first=first, bidirectional=both, **options)
    x = rng.normal(size=(*batch, steps, inputs) if first else (steps, *batch, inputs))
    h, c = (rng.normal(size=(depth * (1 + both), *batch, n)) for n in (options.get("proj_size") or hidden, hidden))
    return Case(make, [x, pick(rng, None, (h, c) if name == "LSTM" else h)])


def rnn(rng):
    return recurrent(rng, "RNN", nonlinearity=pick(rng, "tanh", "relu"))


def lstm(rng):
    return recurrent(rng, "LSTM", proj_size=pick(rng, 0, 0, 2))


def gru(rng):
    return recurrent(rng, "GRU")


def cells(rng):
    name, (inputs, hidden), batch = pick(rng, "RNN", "LSTM", "GRU"), sizes(rng, 1, 9, 2), maybe_batch(rng)
    options = {"nonlinearity": pick(rng, "tanh", "relu")} if name == "RNN" else {}
    h, c = (rng.normal(size=(*batch, hidden)) for _ in range(2))
    state = pick(rng, None, (h, c) if name == "LSTM" else h)
    return Case(layer(f"{name}Cell", inputs, hidden, flag(rng), **options), [rng.normal(size=(*batch, inputs)), state])


def hidden_keys(rng, shape, as_float):
    """A mask that is True, or minus infinity, at some keys but never at the first."""
    hidden = rng.random(shape) < 0.3
    hidden[..., 0] = False
    return Constant(np.where(hidden, -np.inf, rng.normal(size=shape))) if as_float else hidden


def dot_product_attention(rng):
    queries, keys, width, value_width = sizes(rng, 1, 7, 4)
    batch, grouped = maybe_batch(rng), flag(rng)
    heads = pick(rng, 1, 2 if grouped else 4)
    shapes = [(*batch, 4, queries, width), (*batch, heads, keys, width), (*batch, heads, keys, value_width)]
    mask_shape = pick(rng, (queries, keys), (*batch, 1, 1, keys), (4, queries, keys))
    # Some rows of the boolean mask hide every key.
    masks = [{"attn_mask": rng.random(mask_shape) < 0.6}, {"attn_mask": rng.normal(size=mask_shape)}]
    make = function("scaled_dot_product_attention", scale=pick(rng, None, 0.7), enable_gqa=grouped)
    return Case(make, [rng.normal(size=shape) for shape in shapes], pick(rng, {}, {"is_causal": True}, *masks))


def multihead_attention(rng):
    heads, size, queries, keys = sizes(rng, 1, 4, 4)
    width, batch, first, kind = heads * size, maybe_batch(rng), flag(rng), pick(rng, "self", "cross", "other widths")
    kdim, vdim = sizes(rng, 2, 6, 2) if kind == "other widths" else (width, width)
    keys = queries if kind == "self" else keys
    inputs = [
        rng.normal(size=(*batch, steps, n) if first else (steps, *batch, n))
        for steps, n in ((queries, width), (keys, kdim), (keys, vdim))
    ]
    extras = {"add_bias_kv": rng.random() < 0.3, "add_zero_attn": rng.random() < 0.3}
    make = layer("MultiheadAttention", width, heads, bias=flag(rng), kdim=kdim, vdim=vdim, batch_first=first, **extras)
    as_float, stack = flag(rng), pick(rng, (), (heads * int(np.prod(batch)),))
    options = {
        "attn_mask": pick(rng, None, hidden_keys(rng, (*stack, queries, keys), as_float)),
        "key_padding_mask": pick(rng, None, hidden_keys(rng, (*batch, keys), as_float)),
        "need_weights": flag(rng),
        "average_attn_weights": flag(rng),
    }
    return Case(make, inputs[:1] * 3 if kind == "self" else inputs, options)


def transformer(rng):
    heads, steps, batch, first = pick(rng, 1, 2, 3), pick(rng, 2, 5), maybe_batch(rng), flag(rng)
    options = {"activation": pick(rng, "relu", "gelu"), "norm_first": flag(rng), "bias": flag(rng)}
    block = layer("TransformerEncoderLayer", heads * 4, heads, 7, 0.0, batch_first=first, **options)
    make = pick(rng, block, block, lambda library: library.TransformerEncoder(block(library), 2))
    x = rng.normal(size=(*batch, steps, heads * 4) if first else (steps, *batch, heads * 4))
    if rng.random() < 0.3:
        return Case(make, [x, ~np.tri(steps, dtype=bool)], {"is_causal": True})
    masks = [pick(rng, None, hidden_keys(rng, shape, False)) for shape in ((steps, steps), (*batch, steps))]
    return Case(make, [x, *masks])


def decoder(rng):
    heads, batch, first = pick(rng, 1, 2), maybe_batch(rng), flag(rng)
    options = {"activation": pick(rng, "relu", "gelu"), "norm_first": flag(rng), "bias": flag(rng)}
    options |= {"dim_feedforward": 7, "dropout": 0.0, "batch_first": first}
    source, target = (rng.normal(size=(*batch, n, heads * 4) if first else (n, *batch, heads * 4)) for n in (5, 3))
    shapes = {"tgt_mask": (3, 3), "memory_mask": (3, 5)}
    shapes |= {"tgt_key_padding_mask": (*batch, 3), "memory_key_padding_mask": (*batch, 5)}
    whole = flag(rng)
    shapes |= {"src_mask": (5, 5), "src_key_padding_mask": (*batch, 5)} if whole else {}
    masks = {name: pick(rng, None, hidden_keys(rng, shape, False)) for name, shape in shapes.items()}
    if rng.random() < 0.3:
        masks |= {"tgt_mask": ~np.tri(3, dtype=bool), "tgt_is_causal": True}
    if whole:
        return Case(layer("Transformer", heads * 4, heads, 1, 2, **options), [source, target], masks)
    block = layer("TransformerDecoderLayer", heads * 4, heads, **options)
    return Case(
        pick(rng, block, lambda library: library.TransformerDecoder(block(library), 2)), [target, source], masks
    )


def instance_norm(rng):
    axes = pick(rng, 1, 2, 3)
    options = {"affine": flag(rng), "track_running_stats": flag(rng), "momentum": pick(rng, 0.1, 0.5, None)}
    x = rng.normal(1, 2, (*maybe_batch(rng), 3, *sizes(rng, 3, 4, axes)))
    return Case(layer(f"InstanceNorm{axes}d", 3, bias=flag(rng), **options), [x])


def norms_without_bias(rng):
    make = pick(rng, layer("BatchNorm1d", 4, bias=False), layer("GroupNorm", 2, 4, bias=False))
    return Case(make, [rng.normal(size=(3, 4, 5))])


def gated(rng):
    return Case(layer("GLU", pick(rng, 0, 1, -1)), [rng.normal(size=(2, 4, 6))])


def bilinear(rng):
    widths, leading = sizes(rng, 1, 6, 3), sizes(rng, 1, 3, rng.integers(3))
    return Case(layer("Bilinear", *widths, bias=flag(rng)), [rng.normal(size=(*leading, n)) for n in widths[:2]])


def padding_layers(rng):
    axes, kind = pick(rng, 1, 2, 3), pick(rng, "Zero", "Constant", "Reflection", "Replication", "Circular")
    amounts = pick(rng, 1, sizes(rng, 0, 2, 2 * axes))
    make = layer(f"{kind}Pad{axes}d", amounts, *[1.5] * (kind == "Constant"))
    return Case(make, [rng.normal(size=(*maybe_batch(rng), 2, *sizes(rng, 3, 5, axes)))])


def cosine_similarity(rng):
    other = pick(rng, (3, 4, 2), (3, 1, 2), (4, 2))
    return Case(layer("CosineSimilarity", pick(rng, 0, 1, -1)), [rng.normal(size=(3, 4, 2)), rng.normal(size=other)])


FAMILIES = [
    *(decoder, instance_norm, norms_without_bias, gated, bilinear, padding_layers, cosine_similarity),
    *(linear, embedding, rearranging, activations, convolution, convolution_2d, transposed_convolution, padding),
    *(max_pooling, average_pooling, adaptive_pooling, batch_norm, layer_norm, group_norm, rnn, lstm, gru, cells),
    *(dot_product_attention, multihead_attention, transformer),
]


@pytest.mark.parametrize(("dtype", "compiled", "seed"), RUNS)
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_layer_matches_pytorch(family, dtype, compiled, seed):
    rng = np.random.default_rng(seed)
    compare(family(rng), dtype, compiled, rng)


@pytest.mark.parametrize(
    "make",
    [
        layer("Linear", 300, 500),
        layer("Embedding", 300, 50),
        layer("Conv2d", 40, 500, (3, 2), groups=4),
        layer("ConvTranspose2d", 40, 500, 3, groups=2),
        layer("BatchNorm2d", 5),
        layer("LSTM", 30, 150, 2),
        layer("GRUCell", 30, 200),
        layer("Bilinear", 30, 10, 200),
        layer("Transformer", 200, 4, 1, 1, 300),
        layer("TransformerEncoderLayer", 500, 4, 600),
        layer("MultiheadAttention", 500, 4, add_bias_kv=True, kdim=30),
    ],
)
def test_initial_weights_have_pytorchs_distribution(make):
    bb.seed(0), torch.manual_seed(0)
    ours = make(nn).state_dict()
    for key, theirs in make(torch.nn).state_dict().items():
        assert ours[key].dtype == theirs.numpy().dtype
        if not np.array_equal(ours[key], theirs):
            assert ks_2samp(ours[key].ravel(), theirs.numpy().ravel(), method="asymp").pvalue > 1e-4, key


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 1, "std": 2}),
        ("trunc_normal_", {"std": 2}),
        ("trunc_normal_", {"a": 1, "b": 3}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("orthogonal_", {"gain": 2}),
    ],
)
def test_init_has_pytorchs_distribution(name, options):
    bb.seed(0), torch.manual_seed(0)
    ours = getattr(nn.init, name)(np.empty((90, 50, 3, 2)), **options)
    theirs = getattr(torch.nn.init, name)(torch.empty(90, 50, 3, 2), **options)
    assert ks_2samp(ours.ravel(), theirs.numpy().ravel(), method="asymp").pvalue > 1e-4


def public_pairs():
    for ours, theirs in ((nn, torch.nn), (nn.functional, torch.nn.functional)):
        for name in ours.__all__:
            if callable(getattr(theirs, name, None)) and name not in ("Parameter", "Module", "Identity", "Sequential"):
                yield pytest.param(getattr(ours, name), getattr(theirs, name), id=name)


@pytest.mark.parametrize(("ours", "theirs"), list(public_pairs()))
def test_arguments_have_pytorchs_names_places_and_defaults(ours, theirs):
    try:
        expected = inspect.signature(theirs).parameters
    except ValueError:
        pytest.skip("PyTorch's built-in function has no signature")
    if any(each.kind == each.VAR_POSITIONAL for each in expected.values()):
        pytest.skip("PyTorch's signature is *args")
    for place, (name, argument) in enumerate(inspect.signature(ours).parameters.items()):
        if name in ("axis", "batch_first", "divisor_override") and name not in expected:
            continue
        assert argument.default == expected[name].default or name == "activation"
        assert argument.kind == argument.KEYWORD_ONLY or list(expected)[place] == name


def test_each_argument_that_bibun_lacks_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/networks.md").read_text(encoding="utf-8")
    pairs = [(nn, torch.nn), (optim, torch.optim), (distributions, torch.distributions)]
    pairs += [(getattr(nn, name), getattr(torch.nn, name)) for name in ("functional", "init", "utils", "Module")]
    pairs += [(nn.utils.rnn, torch.nn.utils.rnn), (optim.lr_scheduler, torch.optim.lr_scheduler)]
    pairs += [(optim.lr_scheduler.LRScheduler, torch.optim.lr_scheduler.LRScheduler)]
    lacking = set()
    for ours, theirs in pairs:
        for name in set(dir(ours)) & set(dir(theirs)):
            if name[0] != "_" and isinstance(getattr(theirs, name), type | type(compare)) and name != "Any":
                own, their = (inspect.signature(getattr(each, name)).parameters for each in (ours, theirs))
                named = {key for key, each in their.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
                lacking |= {(name, key) for key in named - own.keys() if key[0] != "_"}
    assert ("Linear", "device") in lacking
    assert not [(name, key) for name, key in lacking if f"`{key}`" not in manual]
