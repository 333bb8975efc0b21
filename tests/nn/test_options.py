"""The less usual options of layers and losses, against their equations."""

import numpy as np
import pytest
from scipy import ndimage, spatial, special, stats

import bibun as bb
from bibun import nn
from bibun.nn import functional as F


def test_a_last_window_hangs_over_the_end_only_if_it_starts_inside(run):
    x = np.arange(1.0, 6)[None]
    assert run(lambda x: F.max_pool1d(x, 2, ceil_mode=True), x).tolist() == [[2, 4, 5]]
    assert run(lambda x: F.max_pool1d(x, 2, 2, 1, ceil_mode=True), x).tolist() == [[1, 3, 5]]


@pytest.mark.parametrize(("counted", "expected"), [(True, [2, 6, 3]), (False, [3, 6, 6])])
def test_an_average_counts_the_padding_if_asked_but_never_the_overhang(run, counted, expected):
    pool = nn.AvgPool1d(3, 2, 1, ceil_mode=True, count_include_pad=counted)
    assert run(pool, np.array([[0.0, 6, 6, 6]])).tolist() == [expected]


def test_label_smoothing_spreads_its_share_over_the_classes(run, rng):
    x, labels = rng.normal(size=(4, 3)), np.array([2, 0, 1, 2])
    expected = -np.sum((0.7 * np.eye(3)[labels] + 0.1) * special.log_softmax(x, 1)) / 4
    for target in (labels, np.eye(3)[labels]):
        assert run(nn.CrossEntropyLoss(label_smoothing=0.3), x, target) == pytest.approx(expected)


def test_pos_weight_scales_only_the_positive_term(run, rng):
    x, y, weight = rng.normal(size=(4, 3)), rng.random((4, 3)), np.array([1.0, 2, 5])
    expected = -np.mean(weight * y * special.log_expit(x) + (1 - y) * special.log_expit(-x))
    found = run(lambda x, y: F.binary_cross_entropy_with_logits(x, y, pos_weight=weight), x, y)
    assert found == pytest.approx(expected)


def test_huber_and_smooth_l1_differ_by_their_threshold(run):
    x, y = np.linspace(-4, 4, 9), np.zeros(9)
    expected = special.huber(2.5, x).mean()
    assert run(nn.HuberLoss(delta=2.5), x, y) == pytest.approx(expected)
    assert run(nn.SmoothL1Loss(beta=2.5), x, y) == pytest.approx(expected / 2.5)


def test_a_gru_follows_its_equations(run, rng):
    layer, xs, h = nn.GRU(2, 3, dtype=float), rng.normal(size=(4, 5, 2)), np.zeros((5, 3))
    w_ih, w_hh, b_ih, b_hh = layer.state_dict().values()
    for x in xs:
        given, kept = np.split(x @ w_ih.T + b_ih, 3, 1), np.split(h @ w_hh.T + b_hh, 3, 1)
        reset, update = special.expit(given[0] + kept[0]), special.expit(given[1] + kept[1])
        h = (1 - update) * np.tanh(given[2] + reset * kept[2]) + update * h
    np.testing.assert_allclose(run(lambda xs: layer(xs)[0].data, xs)[-1], h)


def test_piecewise_and_gated_activations(run):
    x = np.array([-800.0, -3, -1, 0.5, 3, 800])
    np.testing.assert_allclose(run(nn.Mish(), x), x * np.tanh(np.logaddexp(0, x)))
    np.testing.assert_allclose(run(nn.Hardswish(), x), x * np.clip(x + 3, 0, 6) / 6)
    np.testing.assert_allclose(run(nn.GLU(), x), x[:3] * special.expit(x[3:]))
    assert run(bb.grad(lambda x: nn.Hardtanh(-1, 3)(x).sum()), x).tolist() == [0, 0, 0, 1, 0, 0]


def test_softmax_casts_first(run):
    found = run(lambda x: F.softmax(x, 0, dtype=np.float32), np.array([0, -30], np.float16))
    assert found.dtype == np.float32 and found[1] == pytest.approx(np.exp(-30), rel=1e-5, abs=0)


def test_a_hard_gumbel_draw_is_one_hot_with_the_classes_probabilities(run, rng):
    logits = np.log([0.1, 0.3, 0.6])[:, None] + np.zeros(4000)
    drawn = run(lambda x: F.gumbel_softmax(x, 0.5, hard=True, dim=0), logits)
    assert set(drawn.flat) == {0, 1} and (drawn.sum(0) == 1).all()
    np.testing.assert_allclose(drawn.mean(1), [0.1, 0.3, 0.6], atol=0.03)
    assert bb.grad(lambda x: F.gumbel_softmax(x, hard=True)[0])(np.zeros(3))[0] > 0


def test_likelihood_losses_match_scipy(run, rng):
    x, y, variance, counts = *rng.normal(size=(2, 4, 3)), rng.uniform(0.5, 2, 4), rng.poisson(30, (4, 3))
    expected = -stats.norm.logpdf(y, x, np.sqrt(variance)[:, None]).mean()
    assert run(nn.GaussianNLLLoss(full=True), x, y, variance) == pytest.approx(expected)
    expected = -stats.poisson.logpmf(counts, np.exp(x)).mean()
    assert run(nn.PoissonNLLLoss(full=True), x, counts) == pytest.approx(expected, abs=1 / (12 * counts.min()))


def test_a_weighted_mean_squared_error_divides_by_the_weights(run, rng):
    x, y, weight = rng.random((3, 4, 2))
    found = run(lambda x, y, w: F.mse_loss(x, y, weight=w), x, y, weight)
    assert found == pytest.approx(np.average((x - y) ** 2, weights=weight))


def test_bilinear_and_cosine_follow_their_equations(run, rng):
    a, b, weight = *rng.normal(size=(2, 4, 3)), rng.normal(size=(2, 3, 3))
    np.testing.assert_allclose(run(F.bilinear, a, b, weight), np.einsum("ni,oij,nj->no", a, weight, b))
    expected = [1 - spatial.distance.cosine(row, b[0]) for row in a]
    np.testing.assert_allclose(run(nn.CosineSimilarity(), a, b[:1]), expected)


def test_instance_norm_standardises_each_example_and_tracks_their_mean(run, rng):
    layer, x = nn.InstanceNorm1d(2, 1e-300, 1.0, track_running_stats=True, dtype=float), rng.normal(3, 2, (4, 2, 5))
    np.testing.assert_allclose(run(layer, x), stats.zscore(x, 2))
    np.testing.assert_allclose(layer.running_var, x.var(2, ddof=1).mean(0))


def test_padding_layers_and_sequences(run):
    x = np.array([[1.0, 2, 3]])
    layers = [nn.ZeroPad1d, lambda n: nn.ConstantPad1d(n, 9), nn.ReflectionPad1d, nn.ReplicationPad1d, nn.CircularPad1d]
    layers = [make((2, 0)) for make in layers]
    assert run(lambda x: np.stack([each(x)[0, :2] for each in layers]), x).tolist() == [
        [0, 0],
        [9, 9],
        [3, 2],
        [1, 1],
        [2, 3],
    ]
    found = run(lambda a, b: nn.utils.rnn.pad_sequence([a, b], True, -1, "left"), np.array([4]), np.array([5, 6]))
    assert found.tolist() == [[-1, 4], [5, 6]] and found.dtype.kind == "i"


def test_a_pools_indices_name_the_first_maximum_and_never_the_padding(run):
    x = np.array([[[-np.inf, 2, 2], [0, 1, 2], [7, 2, 1]]])
    peaks, places = run(nn.MaxPool2d(2, 2, 1, return_indices=True), x)
    assert places.tolist() == [[[0, 1], [6, 5]]] and np.array_equal(peaks, x.ravel()[places])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "lanczos"])
def test_antialiasing_is_pillows(rng, mode):
    image = pytest.importorskip("PIL.Image")
    x = rng.random((11, 6), np.float32)
    expected = image.fromarray(x).resize((9, 4), image.Resampling[mode.upper()])
    np.testing.assert_allclose(
        F.interpolate(x[None, None], (4, 9), mode=mode, antialias=True)[0, 0], expected, atol=1e-6
    )


def test_pixel_shuffle_spreads_channels_over_squares(run):
    x = np.arange(48.0).reshape(8, 2, 3)
    y = run(nn.PixelShuffle(2), x)
    for row, column in np.ndindex(2, 2):
        np.testing.assert_array_equal(y[:, row::2, column::2], x[2 * row + column :: 4])
    with pytest.raises(ValueError, match="multiple of 9"):
        F.pixel_shuffle(x, 3)


def test_area_and_exact_nearest_resizing():
    x = np.arange(6.0)[None, None]
    assert F.interpolate(x, 2, mode="area").tolist() == F.interpolate(x, 2, mode="nearest-exact").tolist() == [[[1, 4]]]


@pytest.mark.parametrize(
    ("padding", "outside"), [("zeros", "grid-constant"), ("border", "nearest"), ("reflection", "mirror")]
)
def test_grid_sample_matches_scipy(run, rng, padding, outside):
    x, grid = rng.normal(size=(1, 1, 4, 5)), rng.normal(size=(1, 3, 6, 2))
    places = np.moveaxis((grid[0, ..., ::-1] + 1) / 2 * [3, 4], -1, 0)
    found = run(lambda x, grid: F.grid_sample(x, grid, padding_mode=padding, align_corners=True), x, grid)
    np.testing.assert_allclose(found[0, 0], ndimage.map_coordinates(x[0, 0], places, order=1, mode=outside), atol=1e-12)


def test_an_identity_warp_to_a_larger_size_is_interpolation(rng):
    x = rng.normal(size=(1, 2, 4, 5))
    warped = F.grid_sample(x, F.affine_grid(np.eye(2, 3)[None], (1, 2, 7, 6)), "bicubic", "border")
    np.testing.assert_allclose(warped, F.interpolate(x, (7, 6), mode="bicubic"), atol=1e-12)


def test_a_transformers_decoder_sees_the_source_and_no_later_step(rng):
    model, (source, target) = nn.Transformer(4, 2, 1, 1, 5, 0.0, dtype=float), rng.normal(size=(2, 3, 4))
    mask = model.generate_square_subsequent_mask(3)
    slopes = bb.grad(lambda *xs: model(*xs, tgt_mask=mask)[1, 0], (0, 1))(source, target)
    assert [np.asarray(each.data).any(1).tolist() for each in slopes] == [[True] * 3, [True, True, False]]
