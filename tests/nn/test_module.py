import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import bibun as bb
from bibun import nn


class Tangle(nn.Module):
    """Members in every kind of place, one of them twice. It does not call `super().__init__()`."""

    def __init__(self):
        self.scale = nn.Parameter(np.ones(2, np.float32))
        self.blocks = [nn.Linear(2, 2), (nn.BatchNorm1d(2),)]
        self.heads = {"a": nn.Linear(2, 2, bias=False), "again": self.blocks[0]}
        self.notes = [1, "two", np.zeros(3)]
        self.register_buffer("count", np.zeros((), np.int64))
        self.register_buffer("cache", np.zeros(2, np.float32), persistent=False)

    def forward(self, x):
        return self.heads["a"](self.blocks[1][0](self.blocks[0](x))) * self.scale


def names(pairs):
    return [name for name, _ in pairs]


def same_state(a, b):
    return a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)


def test_members_of_lists_and_dicts_are_found_and_shared_ones_count_once():
    model = Tangle()
    layers = ["blocks.0.weight", "blocks.0.bias", "blocks.1.0.weight", "blocks.1.0.bias", "heads.a.weight"]
    assert names(model.named_parameters()) == ["scale", *layers]
    assert names(model.named_children()) == ["blocks.0", "blocks.1.0", "heads.a"]
    assert names(model.named_buffers(recurse=False)) == ["count", "cache"]
    assert model.get_submodule("heads.again") is model.blocks[0]
    state = model.state_dict()
    assert {"count", "heads.again.weight", "blocks.1.0.num_batches_tracked"} <= state.keys()
    assert "cache" not in state


def test_a_shared_parameter_gets_both_gradients_and_is_listed_once(run):
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    second.weight = nn.init.constant_(first.weight, 3)
    model = nn.Sequential(first, second)

    def step(x):
        model.zero_grad()
        model(x).sum().backward()
        return [parameter.grad.data for parameter in model.parameters()]

    assert np.array_equal(run(step, np.ones((1, 1), np.float32)), [[[6]]])


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
def test_a_wrapped_layer_is_found_and_gets_its_gradient(wrapper):
    layer = nn.Linear(2, 1)
    model = nn.Sequential(getattr(bb, wrapper)(layer)).eval()
    assert list(model.state_dict()) == ["0.weight", "0.bias"]
    assert not layer.training
    for _ in range(3):
        model(np.ones(2, np.float32)).backward()
    assert layer.weight.grad.data.tolist() == [[3, 3]]


def test_layers_in_a_set_are_refused_rather_than_missed():
    model = Tangle()
    model.extra = {nn.Linear(1, 1)}
    with pytest.raises(TypeError, match="'extra' is a set"):
        list(model.parameters())


def test_train_and_eval_reach_every_layer():
    model = Tangle().eval()
    assert not any(module.training for module in model.modules())
    assert all(module.training for module in model.train().modules())


def test_zero_grad_and_freezing(rng):
    model, x = Tangle(), rng.normal(size=(4, 2))
    model.blocks[0].requires_grad_(False)
    model(x).sum().backward()
    assert model.blocks[0].weight.grad is None
    assert model.heads["a"].weight.grad is not None
    model.zero_grad(set_to_none=False)
    assert model.scale.grad.data.tolist() == [0, 0]
    model.zero_grad()
    assert all(parameter.grad is None for parameter in model.parameters())


def test_to_converts_floats_and_keeps_the_parameter_objects(rng):
    model, x = Tangle(), rng.normal(size=(4, 2)).astype(np.float32)
    before = list(model.parameters())
    model.scale.requires_grad = False
    model(x).sum().backward()
    assert model.to(np.float64) is model
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert {array.dtype.name for array in model.state_dict().values()} == {"float64", "int64"}
    assert model.blocks[0].weight.grad.dtype == model.cache.dtype == np.float64
    assert not model.scale.requires_grad
    assert model.float()(x).dtype == np.float32
    with pytest.raises(TypeError, match="float dtype"):
        model.to(np.int32)


def test_a_state_is_a_copy_and_loads_in_place():
    source, model = Tangle(), Tangle()
    state, weight = source.state_dict(), model.blocks[0].weight.data
    source.scale.data += 1
    assert state["scale"].tolist() == [1, 1]
    assert model.load_state_dict(state) == ([], [])
    assert model.blocks[0].weight.data is weight
    assert same_state(model.state_dict(), state)


def test_a_bad_state_lists_every_fault_and_changes_nothing():
    model, state = Tangle(), Tangle().state_dict()
    before = model.state_dict()
    del state["scale"], state["blocks.0.bias"]
    state |= {"spare": np.zeros(1), "heads.a.weight": np.zeros(2), "count": np.array(0.5)}
    state |= {"blocks.1.0.bias": np.array(["a", "b"]), "blocks.1.0.weight": np.full(2, 1e300)}
    with pytest.raises(ValueError, match="nothing was loaded") as caught:
        model.load_state_dict(state)
    for part in (
        "missing: scale, blocks.0.bias",
        "unexpected: spare",
        "heads.a.weight: expected shape (2, 2), but got shape (2,)",
        "count: its float64 values do not fit in int64",
        "blocks.1.0.bias: expected numbers",
        "blocks.1.0.weight: its float64 values do not fit in float32",
    ):
        assert part in str(caught.value)
    assert same_state(model.state_dict(), before)


def test_a_loose_load_returns_the_keys_but_still_refuses_wrong_shapes():
    model = nn.Linear(1, 1)
    assert model.load_state_dict({"weight": [[2]], "other": 0}, strict=False) == (["bias"], ["other"])
    assert model.weight.item() == 2
    with pytest.raises(nn.StateError, match="expected shape"):
        model.load_state_dict({"weight": [2]}, strict=False)
    with pytest.raises(TypeError, match=r"bb\.load"):
        model.load_state_dict("weights.safetensors")


def test_loading_a_modules_own_arrays_swapped():
    model = nn.LayerNorm(2)
    model.load_state_dict({"weight": model.bias, "bias": model.weight.data[::-1]})
    assert (model.weight.data.tolist(), model.bias.data.tolist()) == ([0, 0], [1, 1])


def test_a_buffer_rebound_to_a_scalar_is_still_saved_and_loaded():
    model = Tangle()
    model.count = model.count + 1
    state = model.state_dict()
    model.count = 7
    model.load_state_dict(state)
    assert model.count == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_independent_and_keeps_sharing(duplicate, rng):
    model, x = nn.Sequential(Tangle(), nn.TransformerEncoderLayer(2, 1, 3), nn.GRU(2, 2)).eval(), rng.random((4, 2))
    model(x)[0].sum().backward()
    twin = duplicate(model)
    assert np.array_equal(twin(x)[0].data, model(x)[0].data)
    assert twin[0].heads["again"] is twin[0].blocks[0]
    model.zero_grad(), twin.zero_grad()
    twin(x)[0].sum().backward()
    twin[0].scale.data += 1
    assert model[0].scale.grad is None
    assert twin[0].scale.grad is not None
    assert model[0].scale.data.tolist() == [1, 1]


def test_a_model_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        model = Tangle()
        model(np.eye(2)).sum().backward()
        model.state_dict()
        weight = weakref.ref(model.blocks[0].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_repr_shows_the_tree_and_the_arguments_that_matter():
    inner = nn.Sequential({"pool": nn.MaxPool2d(2), "out": nn.Linear(3, 4)})
    model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1, bias=False), np.tanh, inner, nn.LSTM(1, 2, batch_first=True))
    assert repr(model).splitlines() == [
        "Sequential(",
        "  (0): Conv2d(in_channels=1, out_channels=2, kernel_size=(3, 3), padding=(1, 1), bias=False)",
        "  (1): tanh",
        "  (2): Sequential(",
        "    (pool): MaxPool2d(kernel_size=2, stride=2)",
        "    (out): Linear(in_features=3, out_features=4)",
        "  )",
        "  (3): LSTM(input_size=1, hidden_size=2, batch_first=True)",
        ")",
    ]


def test_repr_of_a_users_module_with_array_defaults():
    class Scaled(nn.Module):
        def __init__(self, size=np.ones(2), flag=False):  # noqa: B008
            self.size, self.flag = 3, np.ones(2)

    assert repr(Scaled()) == "Scaled(size=3)"


def test_module_list_behaves_as_a_list():
    a, b, c = (nn.Linear(1, n) for n in (1, 2, 3))
    layers = nn.ModuleList([a]).append(c).insert(1, b)
    assert (list(layers), list(layers[1:]), layers[-1], len(layers)) == ([a, b, c], [b, c], c, 3)
    assert layers.pop(0) is a
    layers[0] = a
    layers += [b]
    assert names(layers.named_children()) == ["0", "1", "2"]
    assert list(layers) == [a, c, b]
    with pytest.raises(TypeError, match="must be a Module"):
        layers.append(3)
    with pytest.raises(NotImplementedError, match="ModuleList has no forward"):
        layers(1)


def test_sequential_slices_keep_their_keys_and_can_grow():
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 3))
    tail = model[1:]
    assert list(tail.state_dict()) == ["2.weight", "2.bias"]
    assert len(tail.append(nn.Linear(3, 4))) == 3
    assert tail(np.ones(2)).shape == (4,)
    with pytest.raises(TypeError, match=r"Sequential\(\*layers\)"):
        nn.Sequential([nn.ReLU()])


def test_module_dict_behaves_as_a_dict():
    layers = nn.ModuleDict({"a": nn.Linear(1, 1)})
    layers["b"] = nn.ReLU()
    assert (list(layers), "a" in layers, layers.b) == (["a", "b"], True, layers["b"])
    del layers["b"]
    assert list(layers.state_dict()) == ["a.weight", "a.bias"]
    for name in ("keys", "a.b", "training"):
        with pytest.raises(ValueError, match=name):
            layers[name] = nn.ReLU()


def test_apply_visits_children_first():
    seen = []
    nn.Sequential(nn.Sequential(nn.ReLU()), nn.Tanh()).apply(lambda module: seen.append(type(module).__name__))
    assert seen == ["ReLU", "Sequential", "Tanh", "Sequential"]


def test_a_seed_fixes_the_initial_weights():
    states = []
    for seed in (1, 1, 2):
        bb.seed(seed)
        states.append(nn.Linear(3, 3).state_dict())
    assert same_state(states[0], states[1])
    assert not same_state(states[0], states[2])


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (2, 2, 3)])
def test_orthogonal_init(shape):
    matrix = nn.init.orthogonal_(np.empty(shape), gain=2).reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2)


def test_a_compiled_model_follows_eval_loading_and_replacement(rng):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()), rng.normal(size=(4, 2))
    forward = bb.compile(lambda x: model(x).data)
    forward(x), forward(x)
    for change in (
        model.eval,
        lambda: model[0].load_state_dict(nn.Linear(2, 2).state_dict()),
        lambda: model.__setitem__(0, nn.Linear(2, 2)),
        lambda: model.append(nn.Tanh()),
        model.double,
    ):
        change()
        for _ in range(2):
            np.testing.assert_allclose(forward(x), model(x).data, rtol=1e-6)


def test_skipped_initialisation_draws_nothing():
    before = bb.random.state_dict()
    with nn.init.skipped():
        assert not nn.Linear(2, 2).weight.data.any()
    assert same_state(bb.random.state_dict(), before)
    assert nn.Linear(2, 2).weight.data.all()


@pytest.mark.parametrize("make", [lambda weight: weight.data * 2, lambda weight: weight.T])
def test_a_parameter_is_not_lost_by_assignment(make):
    layer = nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"Linear\.weight is a Parameter"):
        layer.weight = make(layer.weight)
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_a_transform_may_stand_in_for_a_parameter():
    layer = nn.Linear(2, 1)

    def output(weight):
        layer.weight = weight
        return layer(np.array([3.0, 4.0])).sum()

    layer.bias.requires_grad = False
    assert bb.grad(output)(np.ones((1, 2))).tolist() == [[3, 4]]


def test_tied_parameters_cannot_load_different_values():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    untied = model.state_dict()
    model[1].weight = model[0].weight
    with pytest.raises(nn.StateError, match=r"0\.weight and 1\.weight are tied"):
        model.load_state_dict(untied)
    model.load_state_dict(model.state_dict())
    np.testing.assert_array_equal(model[1].weight.data, untied["0.weight"])


def test_members_with_one_key_are_not_saved_as_one():
    model = nn.Module()
    model.heads = {1: nn.Linear(2, 2), "1": nn.Linear(2, 2)}
    with pytest.raises(ValueError, match=r"key 'heads\.1\.weight'"):
        model.state_dict()


def test_a_class_is_not_taken_for_a_layer():
    with pytest.raises(TypeError, match=r"write ReLU\(\.\.\.\)"):
        nn.Sequential(nn.Linear(2, 2), nn.ReLU)


def test_containers_of_parameters():
    model = nn.Module()
    model.scales = nn.ParameterList([np.ones(1), nn.Parameter(np.ones(2))])
    model.shifts = nn.ParameterDict({"a": np.zeros(3)})
    model.scales.insert(0, np.ones(4))
    shapes = {key: value.shape for key, value in copy.deepcopy(model).state_dict().items()}
    assert shapes == {"scales.0": (4,), "scales.1": (1,), "scales.2": (2,), "shifts.a": (3,)}
    assert model.get_parameter("scales.2") is model.scales[1:][-1]
    assert repr(model.shifts) == "ParameterDict(a: (3,))"
    with pytest.raises(IndexError, match="ParameterList of 3"):
        model.scales[3]


def test_parameters_as_a_vector(run):
    layer = nn.Linear(2, 2)
    run(lambda vector: nn.utils.vector_to_parameters(vector, layer.parameters()), np.arange(6.0))
    assert (layer.weight.data.tolist(), layer.bias.data.tolist()) == ([[0, 1], [2, 3]], [4, 5])
    np.square(nn.utils.parameters_to_vector(layer.parameters())).sum().backward()
    assert layer.bias.grad.data.tolist() == [8, 10]
    with pytest.raises(ValueError, match=r"shape \(6,\), but got shape \(7,\)"):
        nn.utils.vector_to_parameters(np.zeros(7), layer.parameters())


@pytest.mark.parametrize(
    ("args", "kwargs", "dtype"),
    [
        ((), {"device": "cpu"}, np.float64),
        ((None,), {}, np.float64),
        (("float16",), {}, np.float16),
        ((), {"dtype": np.float16}, np.float16),
        (("cpu", np.float16), {}, np.float16),
    ],
)
def test_to_takes_a_device_a_dtype_or_both(args, kwargs, dtype):
    assert nn.Linear(2, 2, dtype=np.float64).to(*args, **kwargs).weight.dtype == dtype
