"""The same programs on both devices."""

import copy
import itertools

import numpy as np
import pytest
from gpu.emulator import OUT_OF_MEMORY

import bibun as bb
from bibun import nn, optim
from bibun.nn import functional
from bibun.ops.devices import to_device

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


class First(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


def images():
    layers = [nn.Conv2d(2, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.3)]
    return [*layers, nn.Flatten(), nn.Linear(27, 4)], normal(5, 2, 6, 6)


def tokens():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True)
    return [nn.Embedding(7, 8), block, nn.Flatten(), nn.Linear(24, 4)], RNG.integers(7, size=(5, 3))


MODELS = {
    "dense": lambda: ([nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 4)], normal(5, 6)),
    "images": images,
    "tokens": tokens,
    "lstm": lambda: ([First(nn.LSTM(2, 5, batch_first=True)), nn.Flatten(), nn.Linear(20, 4)], normal(5, 4, 2)),
}
LABELS = np.array([0, 3, 1, 2, 3])


def training(model, optimizer):
    def step(x, labels):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def dense(device, kind=optim.Adam):
    bb.seed(0)
    model = nn.Sequential(*MODELS["dense"]()[0]).to(device)
    return model, kind(model.parameters(), lr=0.05)


def assert_same(got, wanted, tolerance=2e-5):
    assert got.keys() == wanted.keys()
    for key in wanted:
        np.testing.assert_allclose(np.asarray(got[key]), np.asarray(wanted[key]), tolerance, tolerance, err_msg=key)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_training_matches_the_cpu(name, compiled):
    bb.seed(1)
    layers, x = MODELS[name]()
    outcomes = []
    for device in ("cpu", "cuda"):
        model = copy.deepcopy(nn.Sequential(*layers)).to(device)
        step = training(model, optim.SGD(model.parameters(), lr=0.05, momentum=0.9))
        step = bb.compile(step) if compiled and device == "cuda" else step
        bb.seed(2)
        losses = [step(bb.Variable(x, requires_grad=False).to(device), LABELS) for _ in range(4)]
        assert {each.device for p in model.parameters() for each in (p, p.grad, *losses)} == {device}
        grads = {f"{key}.grad": p.grad.data for key, p in model.named_parameters()}
        outcomes.append({"losses": list(map(float, losses)), **model.state_dict(), **grads})
    assert_same(*outcomes)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW, optim.RMSprop])
def test_optimizers_follow_a_changing_rate(kind, compiled):
    x, states = normal(5, 6), []
    for device in ("cpu", "cuda"):
        model, optimizer = dense(device, kind)
        step = bb.compile(training(model, optimizer)) if compiled else training(model, optimizer)
        for rate in (0.01, 0.03, 0.002, 0.01):
            optimizer.lr = rate
            step(x, LABELS)
        states.append(model.state_dict())
    assert_same(*states)


def test_a_step_is_one_graph():
    step = bb.compile(training(*dense("cuda")))
    for _ in range(3):
        step(normal(5, 6), LABELS)
    assert [each.is_graph for each in step.executables] == [True]


def test_a_failed_check_raises_and_changes_nothing():
    (model, optimizer), x = dense("cuda"), normal(5, 6)
    step, twin = bb.compile(training(model, optimizer)), training(*dense("cpu"))
    step(x, LABELS), twin(x, LABELS)
    before = model.state_dict()
    with pytest.raises(IndexError, match="4000000"):
        step(x, np.array([0, 1, 4_000_000, 2, 3]))
    assert_same(model.state_dict(), before, 0)
    for _ in range(2):
        assert float(step(x, LABELS)) == pytest.approx(float(twin(x, LABELS)), rel=1e-5)


def test_a_check_that_is_late_is_not_taken_to_have_passed(cuda, monkeypatch):
    (model, optimizer), twin, x = dense("cuda"), training(*dense("cpu")), normal(5, 6)
    step = bb.compile(training(model, optimizer))
    monkeypatch.setattr(cuda, "cuGraphLaunch", lambda ready, _: cuda.pending.append(cuda.objects[ready]))
    for _ in range(3):
        assert float(step(x, LABELS)) == pytest.approx(float(twin(x, LABELS)), rel=1e-5)
        with pytest.raises(IndexError):
            step(x, LABELS + 1)


@pytest.mark.parametrize("bad", [0, 1])
def test_each_of_several_checks_raises(bad):
    table, function = to_device(np.arange(4.0), "cuda"), bb.compile(lambda t, i, j: t[i] + t[j])
    indices = [np.array([0, 1]), np.array([2, 3])]
    assert function(table, *indices).tolist() == [2, 4]
    indices[bad][0] = 4
    with pytest.raises(IndexError):
        function(table, *indices)


def test_ctrl_c_as_addresses_are_sent_leaves_no_stale_ones(gpu, monkeypatch):
    @bb.compile
    def double(x):
        x *= 2

    def interrupted(*arguments, upload=gpu.upload):
        upload(*arguments)
        raise KeyboardInterrupt

    first, second = (to_device(np.ones(2), "cuda") for _ in range(2))
    double(first)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gpu, "upload", interrupted)
        double(second)
    double(first)
    assert (first.tolist(), second.tolist()) == ([4, 4], [1, 1])


@pytest.mark.parametrize("wrap", [lambda function: function, bb.compile])
def test_mixing_devices_names_both(wrap):
    model, _ = dense("cuda")
    with pytest.raises(ValueError, match=r'on "cpu".*on "cuda"'):
        wrap(lambda x: model(x))(bb.Variable(normal(5, 6)))


def test_a_compiled_function_follows_its_model_between_devices():
    (model, _), x = dense("cpu"), normal(5, 6)
    predict, results = bb.compile(lambda x: model(x)), []
    for device in ("cpu", "cuda", "cpu"):
        model.to(device).zero_grad()
        y = predict(x)
        (y * y).sum().backward()
        assert y.device == device
        results.append({"y": y.data, **{key: p.grad.data for key, p in model.named_parameters()}})
    assert_same(results[1], results[0])
    assert_same(results[2], results[0], 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_optimizer_made_before_the_move_still_trains(compiled):
    (model, optimizer), twin, x = dense("cpu"), training(*dense("cpu")), normal(5, 6)
    step = training(model.to("cuda"), optimizer)
    step = bb.compile(step) if compiled else step
    for _ in range(3):
        assert float(step(x, LABELS)) == pytest.approx(float(twin(x, LABELS)), rel=1e-5)


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_a_checkpoint_resumes_on_either_device(devices, tmp_path):
    (first, second), x = map(dense, devices), normal(5, 6)
    steps = [bb.compile(training(*each)) for each in (first, second)]
    for _ in range(3):
        steps[0](x, LABELS)
    steps[1](x, LABELS)
    bb.save({"model": first[0], "optimizer": first[1]}, tmp_path / "run.safetensors")
    for part, state in zip(second, map(bb.load(tmp_path / "run.safetensors").get, ("model", "optimizer")), strict=True):
        part.load_state_dict(state)
    for step in steps * 2:
        step(x, LABELS)
    assert_same(second[0].state_dict(), first[0].state_dict())


def test_a_compiled_write_reaches_views_but_not_saved_values():
    w = bb.Parameter(np.arange(4.0)).to("cuda")

    @bb.compile
    def double():
        w.data *= 2

    loss = (w * w).sum()
    double()
    tail = w.data[2:]
    double()
    loss.backward()
    assert (w.data.tolist(), tail.tolist(), w.grad.tolist()) == ([0, 4, 8, 12], [8, 12], [0, 2, 4, 6])
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(w.data)[0] = 1


@pytest.mark.parametrize("wrap", [lambda function: function, bb.compile])
def test_transforms_loops_and_branches(wrap):
    def function(x):
        total, _ = bb.scan(lambda carry, row: (np.tanh(carry + row), None), x[0], x)
        halved = bb.while_loop(lambda v: v.max() > 0.1, lambda v: v / 2, abs(x[0]))
        slopes = bb.vmap(bb.grad(lambda row: np.sin(row).prod()))(x)
        return bb.cond(x.sum() > 0, np.sort, np.cos, total) + halved + slopes.sum(axis=0)

    for x in normal(4, 3) * np.float32([[[1]], [[-1]]]):
        got = wrap(function)(bb.Variable(x).to("cuda").data)
        np.testing.assert_allclose(np.asarray(got), function(x), 1e-5, 1e-6)


@pytest.mark.parametrize("wrap", [lambda function: function, bb.compile])
def test_the_gradient_of_a_while_loop(wrap):
    def function(x):
        def step(state):
            return state[0] + 1, np.sin(state[1]) * x[state[0]]

        return bb.while_loop(lambda state: state[0] < 4, step, (0, x[0]))[1].sum()

    x = normal(4, 3)
    got = wrap(bb.grad(function))(bb.Variable(x).to("cuda").data)
    np.testing.assert_allclose(np.asarray(got), bb.grad(function)(x), 1e-5, 1e-6)


def test_running_out_of_memory_leaves_the_model_intact():
    model = nn.Sequential(nn.Linear(1, 500_000), nn.Tanh(), nn.Linear(500_000, 4)).to("cuda")
    step, before = bb.compile(training(model, optim.Adam(model.parameters()))), model.state_dict()
    with pytest.raises(MemoryError, match="GPU has no room"):
        step(normal(1_000_000, 1), np.zeros(1_000_000, int))
    assert_same(model.state_dict(), before, 0)
    assert np.isfinite(float(step(normal(5, 1), LABELS)))


@pytest.mark.parametrize("compiled", [False, True])
def test_no_room_at_any_allocation_of_a_step_is_a_clear_error(compiled, cuda, monkeypatch):
    (model, optimizer), twin, x = dense("cuda"), training(*dense("cpu")), normal(5, 6)
    step = bb.compile(training(model, optimizer)) if compiled else training(model, optimizer)
    allocate, left = cuda.pool.malloc, 0

    def scarce(size):
        nonlocal left
        left -= 1
        return allocate(size if left >= 0 else 2**40)

    for _ in range(3):
        before = model.state_dict()
        for allowed in itertools.count(step=1 if compiled else 29):
            with monkeypatch.context() as patch:
                patch.setattr(cuda.pool, "malloc", scarce)
                left = allowed
                try:
                    loss = step(x, LABELS)
                    break
                except MemoryError as error:
                    assert "GPU has no room" in str(error)
            assert_same(model.state_dict(), before, 0)
        assert allowed and float(loss) == pytest.approx(float(twin(x, LABELS)), rel=1e-5)


@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuGraphInstantiateWithFlags", "cuGraphLaunch"])
def test_no_room_in_the_driver_leaves_the_model_intact(call, cuda, gpu, monkeypatch):
    (model, optimizer), twin, x = dense("cuda"), training(*dense("cpu")), normal(5, 6)
    step, before = bb.compile(training(model, optimizer)), model.state_dict()
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="GPU has no room"):
        patch.setattr(gpu, "_functions", {})
        patch.setitem(cuda.failures, call, OUT_OF_MEMORY)
        step(x, LABELS)
    assert_same(model.state_dict(), before, 0)
    for _ in range(2):
        assert float(step(x, LABELS)) == pytest.approx(float(twin(x, LABELS)), rel=1e-5)


def test_a_pinned_array_may_be_changed_once_it_is_sent(cuda, monkeypatch):
    x = np.arange(4.0)
    monkeypatch.setattr(cuda, "pinned", {x.ctypes.data})
    sent = to_device(x, "cuda")
    x[:] = 0
    assert sent.tolist() == [0, 1, 2, 3]


def test_profile_says_that_it_needs_the_cpu():
    with pytest.raises(ValueError, match="on the CPU only; on a GPU, use"):
        bb.profile(bb.compile(np.sin), to_device(normal(3), "cuda"))
