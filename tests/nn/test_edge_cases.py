"""Values at the zeros, ties and extremes that random inputs never reach."""

import numpy as np
import pytest

import bibun as bb
from bibun import nn
from bibun.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error")


def value_and_gradient(run, function, x, *constants):
    def step(x, *constants):
        x = bb.Variable(x)
        y = function(x, *constants)
        y.sum().backward()
        return y.data, x.grad.data

    return run(step, np.array(x, np.float32), *constants)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.int64, np.uint64])
def test_cross_entropy_of_huge_logits(run, dtype):
    loss, gradient = value_and_gradient(run, F.cross_entropy, [[0, 1000]], np.zeros(1, dtype))
    assert (loss, loss.dtype, gradient.tolist()) == (1000, np.float32, [[-1, 1]])


def test_cross_entropy_with_a_class_ruled_out(run):
    loss, gradient = value_and_gradient(run, F.cross_entropy, [[0, -np.inf, 0]], np.array([0]))
    assert (loss, gradient.tolist()) == (pytest.approx(np.log(2)), [[-0.5, 0, 0.5]])


def test_an_ignored_row_counts_for_nothing_even_if_it_is_nan(run):
    loss, gradient = value_and_gradient(run, F.cross_entropy, [[0, 0], [np.nan, 1]], np.array([1, -100]))
    assert (loss, gradient.tolist()) == (pytest.approx(np.log(2)), [[0.5, -0.5], [0, 0]])


def test_binary_cross_entropy_of_a_far_logit(run):
    loss, gradient = value_and_gradient(run, F.binary_cross_entropy_with_logits, [-40], np.ones(1, bool))
    assert (loss, loss.dtype, gradient.tolist()) == (40, np.float32, [-1])


def test_binary_cross_entropy_of_a_zero_logit(run):
    _, gradient = value_and_gradient(run, F.binary_cross_entropy_with_logits, [0], np.ones(1))
    assert gradient.tolist() == [-0.5]


def test_binary_cross_entropy_of_certainties(run):
    def losses(x, target):
        return F.binary_cross_entropy(x, target, reduction="none")

    loss, gradient = value_and_gradient(run, losses, [0, 1, 0, 1], np.array([0, 1, 1, 0]))
    assert loss.tolist() == [0, 0, 100, 100]
    assert np.isfinite(gradient).all()


def test_divergence_where_both_probabilities_are_zero(run):
    loss, gradient = value_and_gradient(run, nn.KLDivLoss(reduction="sum"), [0, -np.inf], np.array([1.0, 0]))
    assert (loss, gradient.tolist()) == (0, [-1, 0])


@pytest.mark.parametrize("as_float", [False, True])
def test_attention_with_a_fully_masked_row(run, rng, as_float):
    allowed = np.array([[True, False, True], [False] * 3, [True] * 3])
    mask = np.where(allowed, 0, -np.inf) if as_float else allowed
    y, gradient = value_and_gradient(
        run, lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), rng.normal(size=(3, 4)), mask
    )
    assert y.dtype == np.float32
    assert not y[1].any()
    assert y[[0, 2]].all()
    assert np.isfinite(gradient).all()


def test_a_sequence_that_is_all_padding_stays_finite(run, rng):
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    padding = np.array([[False, True], [True, True]])
    found = value_and_gradient(run, lambda x, mask: layer(x, None, mask), rng.normal(size=(2, 2, 4)), padding)
    assert np.isfinite(found).all()


@pytest.mark.parametrize("layer", [nn.LayerNorm(4), nn.GroupNorm(1, 4)], ids=repr)
def test_normalization_far_from_zero(run, layer):
    y, _ = value_and_gradient(run, layer, [[40000, 40001, 40002, 40003]])
    np.testing.assert_allclose(y, [[-1.3416, -0.4472, 0.4472, 1.3416]], atol=1e-4)


def test_padded_max_pool_of_negative_values(run):
    y, gradient = value_and_gradient(run, nn.MaxPool2d(3, 2, 1), np.full((1, 1, 4, 4), -1))
    assert (y == -1).all()
    assert gradient.sum() == pytest.approx(4)
    assert (F.max_pool2d(np.full((1, 4, 4), -1), 3, 2, 1) == -1).all()


def test_nan_passes_through_relu_and_max_pool(run):
    x = np.array([[np.nan, 1]], np.float32)
    assert np.isnan(run(F.relu, x)[0, 0])
    assert np.isnan(run(nn.MaxPool1d(2), x)).all()


def test_softmax_of_huge_values(run):
    assert run(lambda x: F.softmax(x / 3), np.array([1e10, 1e10, 0], np.float32)).tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize(
    ("layer", "values", "slopes"),
    [
        (nn.Sigmoid(), [0, 0.5, 1], [0, 0.25, 0]),
        (nn.ELU(), [-1, 0, 1e4], [0, 1, 1]),
        (nn.GELU(), [0, 0, 1e4], [0, 0.5, 1]),
        (nn.GELU("tanh"), [0, 0, 1e4], [0, 0.5, 1]),
        (nn.SiLU(), [0, 0, 1e4], [0, 0.5, 1]),
        (nn.Softplus(), [0, np.log(2), 1e4], [0, 0.5, 1]),
        (nn.LeakyReLU(0.5), [-5e3, 0, 1e4], [0.5, 0.5, 1]),
        (nn.ReLU(), [0, 0, 1e4], [0, 0, 1]),
    ],
    ids=lambda value: repr(value) if isinstance(value, nn.Module) else "",
)
def test_activations_at_zero_and_far_from_it(run, layer, values, slopes):
    y, gradient = value_and_gradient(run, layer, [-1e4, 0, 1e4])
    assert y.dtype == gradient.dtype == np.float32
    np.testing.assert_allclose([y, gradient], [values, slopes], rtol=1e-6, atol=1e-30)


def test_inplace_changes_the_input_and_keeps_the_gradient(run):
    def through(x):
        y = x * 2
        F.silu(y, inplace=True)
        return y

    expected = value_and_gradient(run, lambda x: F.silu(x * 2), [-1, 3])
    np.testing.assert_allclose(value_and_gradient(run, through, [-1, 3]), expected, rtol=1e-6)
    plain = np.array([-1.0, 1])
    assert F.relu(plain, inplace=True) is plain
    assert plain.tolist() == [0, 1]


def test_dropout_keeps_the_mean_and_draws_the_same_masks_compiled():
    layer, x = nn.Dropout(0.25), np.ones(20_000, np.float32)
    draws = []
    for function in (layer, bb.compile(layer)):
        bb.seed(3)
        draws.append([function(x) for _ in range(3)])
    first, second, _ = draws[0]
    assert np.array_equal(*draws)
    assert set(first.tolist()) == {0, np.float32(4 / 3).item()}
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert not np.array_equal(first, second)
    assert layer.eval()(x) is x


def test_dropout_of_everything_and_of_channels(run):
    assert not np.any(value_and_gradient(run, nn.Dropout(1.0), [1, 2]))
    y = run(nn.Dropout2d(), np.ones((6, 6, 2, 2)))
    assert (y == y[..., :1, :1]).all()
    assert set(y.flat) == {0, 2}


@pytest.mark.parametrize(
    "layer",
    [nn.GRU(4, 4, 2, dropout=0.5), nn.TransformerEncoderLayer(4, 2, 4, 0.5)],
    ids=lambda layer: type(layer).__name__,
)
def test_dropout_within_layers_is_on_only_in_training(layer, rng):
    x = rng.normal(size=(5, 2, 4))
    assert not np.array_equal(layer(x)[0].data, layer(x)[0].data)
    layer.eval()
    assert np.array_equal(layer(x)[0].data, layer(x)[0].data)


@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (nn.Linear(2, 3), (0, 2), (0, 3)),
        (nn.Conv2d(2, 2, 3, padding=1, groups=2), (0, 2, 4, 4), (0, 2, 4, 4)),
        (nn.ConvTranspose2d(1, 2, 2, 2), (0, 1, 4, 4), (0, 2, 8, 8)),
        (nn.MaxPool2d(2), (0, 1, 4, 4), (0, 1, 2, 2)),
        (nn.Flatten(), (0, 2, 3), (0, 6)),
        (nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), (0, 3, 4), (0, 3, 4)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_empty_batch(run, layer, shape, expected):
    y, gradient = value_and_gradient(run, layer, np.zeros(shape))
    assert (y.shape, gradient.shape) == (expected, shape)


with_settings = pytest.mark.parametrize(
    "function",
    [
        lambda x, number: F.huber_loss(F.pad(x, (1, 0), value=number), np.zeros((2, 3), int), delta=number + 0.1),
        lambda x, number: F.scaled_dot_product_attention(x, x, x, scale=number, dropout_p=number),
        lambda x, number: F.softplus(F.elu(F.leaky_relu(x, number), number), number + 1),
        lambda x, number: F.rms_norm(F.layer_norm(x, np.array([2]), eps=number), 2, eps=number),
        lambda x, number: F.batch_norm(x, None, None, training=True, eps=number + 1e-5),
        lambda x, number: F.smooth_l1_loss(x, -x, beta=number),
        lambda x, number: F.cross_entropy(x, [0, 1], label_smoothing=number),
    ],
)


@with_settings
def test_a_numpy_number_as_a_setting_keeps_float32(run, function):
    assert run(lambda x: function(x, 1 / np.sqrt(2)), np.eye(2, dtype=np.float32)).dtype == np.float32


@with_settings
def test_a_setting_may_be_an_argument_of_a_compiled_function(function):
    compiled, x = bb.compile(function), np.eye(2, dtype=np.float32)
    for number in (0.1, 0.2, 0.3, 0.0, 0.5):
        bb.seed(0)
        expected = function(x, number)
        bb.seed(0)
        np.testing.assert_allclose(compiled(x, number), expected, rtol=1e-5, atol=1e-6, strict=True)


def test_the_first_of_tied_elements_gets_the_gradient_of_a_pool(run):
    x = [[[1, 2, 0, 0], [2, 2, 0, 0]]]
    peaks, gradient = value_and_gradient(run, lambda x: F.max_pool2d(x, 2), x)
    assert (peaks.tolist(), gradient.tolist()) == ([[[2, 0]]], [[[0, 1, 1, 0], [0, 0, 0, 0]]])


def test_transforms_agree_on_tied_pools(run):
    def pool(x):
        return F.max_pool1d(x, 3, 2)

    def derivatives(x):
        tangents = np.arange(10.0).reshape(x.shape)
        each = bb.vmap(bb.grad(lambda x: pool(x).sum()))(x)
        return bb.jvp(pool, (x,), (tangents,))[1], each, bb.grad(lambda x: bb.vmap(pool)(x).sum())(x)

    forward, each, whole = run(derivatives, np.array([[[1.0, 3, 3, 3, 0]], [[5, 5, 5, 5, 5]]]))
    assert forward.tolist() == [[[1, 2]], [[5, 7]]]
    assert each.tolist() == whole.tolist() == [[[0, 1, 1, 0, 0]], [[1, 0, 1, 0, 0]]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.mse_loss(x * (x > 290), np.zeros(x.shape, x.dtype)),
        lambda x: F.l1_loss(input=x, target=np.zeros(x.shape, x.dtype)),
        lambda x: F.huber_loss(x, np.zeros(x.shape, x.dtype)),
        lambda x: F.cross_entropy(x.reshape(-1, 2), np.zeros(x.size // 2, int)),
        lambda x: F.nll_loss(x.reshape(-1, 2), np.zeros(x.size // 2, int)),
        lambda x: F.binary_cross_entropy_with_logits(x, np.zeros(x.shape, x.dtype)),
        lambda x: F.layer_norm(x, x.shape[-1]),
        lambda x: F.rms_norm(x, x.shape[-1]),
        lambda x: F.group_norm(x, 1),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.adaptive_avg_pool2d(abs(x), 1),
        lambda x: F.log_softmax(x.reshape(-1) * 0, 0),
        lambda x: F.scaled_dot_product_attention(x[0, 0, :4], x[0, 0, :4], x[0, 0, :4]),
    ],
)
def test_float16_does_not_overflow_on_the_way(run, rng, function):
    x = rng.uniform(-300, 300, (1, 1, 400, 400)).astype(np.float16)
    found = run(function, x)
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, function(x.astype(float)), rtol=1e-3, atol=1e-3)


def test_float16_gradients_are_clipped():
    parameter = nn.Parameter(np.zeros(2, np.float16))
    parameter.grad = np.array([30000, 40000])
    assert nn.utils.clip_grad_norm_(parameter, 1e-3) == 50000
    np.testing.assert_allclose(parameter.grad.data, [6e-4, 8e-4], rtol=1e-3)


def test_normalizing_zeros(run):
    value, gradient = value_and_gradient(run, lambda x: F.normalize(x, eps=0.5), [[0, 0]])
    assert (value.tolist(), gradient.tolist()) == ([[0, 0]], [[2, 2]])


def test_float16_attention_scores_do_not_overflow(run):
    layer, x = nn.MultiheadAttention(4, 1).half(), np.full((2, 4), 300, np.float16)
    layer.in_proj_weight.data[...] = np.tile(np.eye(4), (3, 1))
    weights = run(lambda x: layer(x, x, x)[1].data, x)
    assert (weights.dtype, weights.tolist()) == (np.float16, [[0.5, 0.5], [0.5, 0.5]])


def test_a_probability_that_passes_through_zero_leaves_the_same_masks():
    found = []
    for drop in (F.dropout, bb.compile(F.dropout)):
        bb.seed(0)
        found.append([drop(np.ones(32), p) for p in (0.5, 0.4, 0.3, 0.0, 0.2, 0.0, 0.5)])
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize(
    ("p", "target", "loss", "slope"),
    [
        (0, 1, 100, -1e12),
        (1, 0, 100, 1e12),
        (0, 0.3, 30, -3e11),
        (1e-20, 1, 46.0517, -1e12),
        (0, 0, 0, 0),
        (1, 1, 0, 0),
    ],
)
def test_binary_cross_entropy_of_a_certain_prediction_has_pytorchs_slope(run, p, target, loss, slope):
    found, gradient = value_and_gradient(run, F.binary_cross_entropy, [p], np.array([target], np.float32))
    assert (found, gradient[0]) == pytest.approx((loss, slope), rel=1e-6)


@pytest.mark.parametrize(
    ("mode", "pad", "expected"),
    [
        ("circular", (-1, 1), [1, 2, 3, 4, 1]),
        ("circular", (1, -1), [3, 0, 1, 2, 3]),
        ("circular", (-2, 3), [2, 3, 4, 2, 3, 4]),
        ("circular", (-1, -1), [1, 2, 3]),
        ("reflect", (-2, 4), [2, 3, 4, 3, 2, 1, 0]),
    ],
)
def test_padding_one_side_and_cropping_the_other(run, mode, pad, expected):
    y, gradient = value_and_gradient(run, lambda x: F.pad(x, pad, mode), np.arange(5))
    assert (y.tolist(), gradient.tolist()) == (expected, np.bincount(expected, minlength=5).tolist())


def test_eps_that_would_divide_by_zero_or_worse_is_refused():
    x = np.array([[1, 2], [3, 5]], np.float32)
    for eps in (0, -1e-5, np.nan):
        with pytest.raises(ValueError, match="BatchNorm1d needs eps above 0"):
            nn.BatchNorm1d(2, eps)
    changed = nn.BatchNorm1d(2).eval()
    changed.eps = 0
    for layer in (changed, nn.LayerNorm(2, -1e-5), nn.GroupNorm(1, 2, -1e-5), nn.RMSNorm(2, -1e-5)):
        with pytest.raises(ValueError, match="Norm needs eps"):
            layer(x)
    normalized = bb.compile(lambda eps: F.batch_norm(x, None, None, training=True, eps=eps))
    normalized(0.5)
    with pytest.raises(ValueError, match="BatchNorm needs eps"):
        normalized(0.0)


def test_the_size_from_which_an_eager_activation_is_fused_costs_no_trace():
    step = bb.compile(lambda x: F.sigmoid(F.relu(x)))
    for length in (40, 41, 42, 43):
        step(np.ones(length))
    traces = len(step.executables)
    assert (step(np.zeros(2**16)) == 0.5).all()
    assert len(step.executables) == traces


@pytest.mark.parametrize("amounts", [(0, 0), (-1, 0)])
@pytest.mark.parametrize("mode", ["constant", "reflect", "circular"])
def test_a_pad_that_adds_nothing_still_copies(mode, amounts):
    x = np.ones((1, 4))
    assert not np.shares_memory(F.pad(x, amounts, mode), x)
