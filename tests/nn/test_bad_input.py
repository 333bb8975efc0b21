import re

import numpy as np
import pytest

import bibun as bb
from bibun import nn, optim
from bibun.nn import functional as F


@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (nn.Linear(3, 2), (5, 4), "(..., 3)"),
        (nn.Linear(3, 2), (), "(..., 3)"),
        (nn.Conv1d(3, 2, 1), (5, 4, 9), "(batch, 3, length)"),
        (nn.Conv2d(4, 2, 3, groups=2), (5, 28, 28, 4), "(batch, 4, height, width)"),
        (nn.Conv2d(1, 2, 5, dilation=2), (5, 1, 8, 9), "at least (9, 9)"),
        (nn.ConvTranspose2d(3, 2, 1), (5, 2, 4, 4), "(batch, 3, height, width)"),
        (nn.MaxPool2d(2), (5, 5), "(batch, channels, height, width)"),
        (nn.AvgPool2d(3), (1, 1, 2, 5), "at least (3, 3)"),
        (nn.AdaptiveAvgPool2d(1), (5, 5), "(batch, channels, height, width)"),
        (nn.BatchNorm1d(3), (5, 4), "(batch, 3) or (batch, 3, length)"),
        (nn.BatchNorm2d(3), (3, 3, 3), "(batch, 3, height, width)"),
        (nn.LayerNorm((2, 3)), (5, 3, 2), "(..., 2, 3)"),
        (nn.RMSNorm(3), (5, 1), "(..., 3)"),
        (nn.GroupNorm(2, 4), (5, 6), "(batch, 4)"),
        (nn.LSTM(3, 2, batch_first=True), (5, 4, 2), "(batch, steps, 3)"),
        (nn.GRUCell(3, 2), (5, 4, 3), "(batch, 3)"),
        (nn.TransformerEncoderLayer(4, 2, 4), (5, 2, 3), "(steps, batch, 4)"),
        (nn.Unflatten(1, (2, 3)), (5, 7), "(5, 6)"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_a_wrong_shape_names_the_layer_and_both_shapes(layer, shape, expected):
    with pytest.raises(ValueError, match=f"^{type(layer).__name__} .*{re.escape(expected)}.*{re.escape(str(shape))}"):
        layer(np.zeros(shape))


@pytest.mark.parametrize(
    "loss",
    [
        *(F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss, F.kl_div),
        *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
    ],
)
def test_a_loss_does_not_broadcast(run, loss):
    with pytest.raises(ValueError, match=re.escape("(3,) and a target of shape (3, 1)")):
        run(loss, np.zeros(3), np.zeros((3, 1)))


X, LABELS = np.zeros((2, 3)), np.zeros(2, int)
SEQUENCE = np.zeros((5, 2, 4))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: F.cross_entropy(X, LABELS[:, None]), ValueError, "labels of shape (2,), but got shape (2, 1)"),
        (lambda: F.cross_entropy(X, LABELS * 1.0), TypeError, "astype(int)"),
        (lambda: F.cross_entropy(X, LABELS, np.ones(2)), ValueError, "a weight of shape (3,)"),
        (lambda: F.cross_entropy(X, LABELS, label_smoothing=2), ValueError, "between 0 and 1"),
        (lambda: F.cross_entropy(X, X, ignore_index=0), ValueError, "ignore_index"),
        (lambda: F.nll_loss(X, LABELS - 1), IndexError, "label -1, but there are 3 classes"),
        (lambda: F.mse_loss(X, X, reduction="avg"), ValueError, "'mean' or 'sum' or 'none', but got 'avg'"),
        (lambda: F.mse_loss(X, X, size_average=False), TypeError, "size_average"),
        (lambda: F.binary_cross_entropy(X - 1, X), ValueError, "with_logits"),
        (lambda: nn.BCEWithLogitsLoss(pos_weight=[1, 2])(X, X), ValueError, "pos_weight that broadcasts"),
        (lambda: F.softmax(SEQUENCE), ValueError, "dim=-1"),
        (lambda: F.softmax(X, 0, axis=1), TypeError, "give one"),
        (lambda: nn.Embedding(3, 2)([0, 3]), IndexError, "index 3, but it has 3 rows"),
        (lambda: nn.Embedding(3, 2)([-1]), IndexError, "index -1"),
        (lambda: nn.Embedding(3, 2)([0.0]), TypeError, "integers"),
        (lambda: nn.Embedding(3, 2, max_norm=1), TypeError, "max_norm"),
        (lambda: nn.Linear(2.0, 3), TypeError, "in_features to be an integer"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), ValueError, "in_channels (3) to be divisible by groups (2)"),
        (lambda: nn.Conv2d(1, 1, 3, 2, "same"), ValueError, "stride of 1"),
        (lambda: nn.Conv2d(1, 1, (3, 3, 3)), ValueError, "one integer or 2"),
        (lambda: nn.Conv2d(1, 1, 3, stride=0), ValueError, "stride to be at least 1"),
        (lambda: nn.ConvTranspose2d(1, 1, 3, output_padding=1), ValueError, "less than the stride"),
        (lambda: nn.ConvTranspose1d(2, 1, 3, 2)(X, [9]), ValueError, "sizes [7] to [8]"),
        (lambda: nn.MaxPool1d(2, padding=2)(X), ValueError, "at most half"),
        (lambda: nn.Embedding(3, 2, max_norm=1), TypeError, "max_norm"),
        (lambda: nn.GLU()(np.ones((2, 3))), ValueError, "divisible"),
        (lambda: nn.ZeroPad2d((1, 2, 3)), ValueError, "one integer or 4"),
        (lambda: nn.InstanceNorm1d(2)(np.ones((3, 2, 1))), ValueError, "more than one value"),
        (lambda: nn.GaussianNLLLoss()(np.ones(2), np.ones(2), -1.0), ValueError, "0 or more"),
        (lambda: F.grid_sample(np.ones((1, 1, 2, 2)), np.ones((1, 2, 2, 3))), ValueError, "a grid"),
        (lambda: F.interpolate(np.ones((1, 1, 2, 2)), 3, antialias=True), ValueError, "antialias"),
        (lambda: nn.Dropout(1.5), ValueError, "between 0 and 1"),
        (lambda: F.batch_norm(X, [0, 0, 0], [1, 1, 1], training=True), TypeError, "arrays of floats"),
        (lambda: nn.GELU("fast"), ValueError, "'none' or 'tanh'"),
        (lambda: nn.LSTM(4, 3)(SEQUENCE, np.zeros((2, 2, 3))), TypeError, "pair (h, c)"),
        (lambda: nn.GRU(4, 3)(SEQUENCE, X), ValueError, "state of shape (1, 2, 3), but got shape (2, 3)"),
        (lambda: nn.RNN(4, 3)(SEQUENCE[:0]), ValueError, "at least one step"),
        (lambda: nn.GRU(4, 3, proj_size=1), ValueError, "proj_size"),
        (lambda: nn.MultiheadAttention(4, 3), ValueError, "divisible by num_heads"),
        (lambda: nn.MultiheadAttention(4, 2)(*[SEQUENCE] * 3, X > 0), ValueError, "mask of shape (2, 5)"),
        (lambda: F.scaled_dot_product_attention(X, X, X, np.eye(2, dtype=int)), TypeError, "booleans"),
        (lambda: F.scaled_dot_product_attention(X, X, X, X), ValueError, "broadcasts to shape (2, 2)"),
    ],
)
def test_a_bad_argument_is_named(call, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        call()


def test_batch_norm_refuses_a_batch_of_one_and_keeps_its_statistics():
    layer = nn.BatchNorm1d(3)
    with pytest.raises(ValueError, match=r"\(1, 3\); call eval"):
        layer(np.ones((1, 3)))
    assert (layer.num_batches_tracked, layer.running_mean.tolist()) == (0, [0, 0, 0])


@pytest.mark.parametrize("prepare", [lambda step: step, lambda step: bb.compile(step)], ids=["eager", "compiled"])
@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_leaves_the_parameters_alone(prepare, label):
    model = nn.Linear(3, 3)
    optimizer = optim.Adam(model.parameters())

    @prepare
    def step(labels):
        optimizer.zero_grad()
        F.cross_entropy(model(X + 1), labels).backward()
        optimizer.step()

    step(LABELS), step(LABELS)
    before = model.weight.data.copy()
    with pytest.raises(IndexError, match=f"label {label}, but there are 3 classes"):
        step(np.array([0, label]))
    assert np.array_equal(model.weight.data, before)


@pytest.mark.parametrize(("name", "remedy"), [("manual_seed", "bb.seed"), ("zeros", "np.zeros"), ("cat", "np.conc")])
def test_pytorchs_top_level_names_give_the_remedy(name, remedy):
    with pytest.raises(AttributeError, match=f"use {remedy}"):
        getattr(bb, name)
