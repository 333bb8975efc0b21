"""The less usual options of layers and losses, against their equations."""

import numpy as np
import pytest
from scipy import special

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
