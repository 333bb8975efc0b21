import copy
import pickle

import numpy as np
import pytest

import bibun as bb
from bibun import nn, optim
from bibun.nn import utils

NORMS = pytest.mark.parametrize("norm", [utils.weight_norm, utils.spectral_norm])


def test_weight_norm_starts_as_the_layer_was_and_is_right_to_second_order(rng):
    layer, x = nn.Linear(3, 2, dtype=float), rng.normal(size=(4, 3))
    before = layer(x).data
    np.testing.assert_allclose(utils.weight_norm(layer)(x).data, before)
    assert list(layer.state_dict()) == ["bias", "weight_g", "weight_v"] and isinstance(layer, nn.Linear)
    slope = bb.grad(lambda v: np.sin(nn.functional_call(layer, {"weight_v": v}, x)).sum())
    v, direction = layer.requires_grad_(False).weight_v.data, rng.normal(size=(2, 3))
    difference = np.asarray(slope(v + 1e-6 * direction) - slope(v - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(np.asarray(bb.jvp(slope, (v,), (direction,))[1]), difference, atol=1e-6)


def test_spectral_norm_converges_in_training_and_rests_in_evaluation(run, rng):
    layer = utils.spectral_norm(nn.Conv1d(2, 3, 2, dtype=float), n_power_iterations=25)
    x = rng.normal(size=(1, 2, 4))
    run(layer, x)
    assert np.linalg.norm(layer.weight.data.reshape(3, 4), 2) == pytest.approx(1, abs=1e-5)
    layer.weight_u[...] = 1
    run(layer.eval(), x)
    assert (layer.weight_u == 1).all()


@NORMS
def test_a_copy_trains_compiled_as_the_original_does_eagerly(norm, rng):
    layer, x = norm(nn.Linear(3, 2, dtype=float)), rng.normal(size=(4, 3))
    twin = pickle.loads(pickle.dumps(copy.deepcopy(layer)))
    layer(x), twin(x)
    start = layer.weight.data
    for each, wrap in ((layer, lambda f: f), (twin, bb.compile)):
        optimizer = optim.SGD(each.parameters(), 0.1)

        @wrap
        def step(each=each, optimizer=optimizer):
            optimizer.zero_grad()
            np.sin(each(x)).sum().backward()
            optimizer.step()

        for _ in range(4):
            step()
    np.testing.assert_allclose(twin.weight.data, layer.weight.data)
    assert not np.allclose(start, layer.weight.data)


def test_a_new_spectral_layer_can_be_initialised_through_its_weight():
    layer = utils.spectral_norm(nn.Linear(3, 2, bias=False))
    nn.init.constant_(layer.weight, 2)
    assert (layer.weight_orig.data == 2).all()
    np.testing.assert_allclose(layer(np.eye(3)).data, 1 / np.sqrt(6), rtol=1e-6)


def test_removing_them_keeps_the_values_and_restores_the_class(rng):
    layer, x = utils.spectral_norm(utils.weight_norm(nn.RNN(2, 2), "weight_hh_l0"), "weight_ih_l0"), np.ones((3, 2))
    before = layer.eval()(x)[0].data
    utils.remove_spectral_norm(utils.remove_weight_norm(layer, "weight_hh_l0"), "weight_ih_l0")
    assert type(layer) is nn.RNN and layer.state_dict().keys() == nn.RNN(2, 2).state_dict().keys()
    np.testing.assert_array_equal(layer(x)[0].data, before)


@NORMS
def test_mistakes_are_named(norm):
    layer = norm(nn.Linear(3, 2))
    with pytest.raises(ValueError, match="needs a parameter 'weight'"):
        norm(layer)
    with pytest.raises(TypeError, match="is computed from weight_"):
        layer.weight = nn.Parameter(np.zeros((2, 3)))
    with pytest.raises(ValueError, match="no weight_norm to remove"):
        utils.remove_weight_norm(layer, "bias")


def test_initialising_a_computed_weight_raises_instead_of_doing_nothing():
    layer = nn.utils.weight_norm(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="before weight_norm"):
        nn.init.ones_(layer.weight)
    with bb.no_grad(), pytest.raises(ValueError, match="before weight_norm"):
        nn.init.normal_(layer.weight[0])
    nn.init.ones_(layer.weight_v[0])
    assert layer.weight_v.data[0].tolist() == [1, 1]
