import copy
import pickle

import numpy as np
import pytest

import bibun as bb
from bibun import optim
from bibun.nn.clipping import clip_grad_norm_, clip_grad_value_
from bibun.optim import lr_scheduler

METHODS = [optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.NAdam, optim.RAdam]


def problem(method, dtype=np.float64, **settings):
    parameters = [bb.Parameter(np.array([1, -2, 3], dtype)), bb.Parameter(np.array(0.5, dtype))]
    return parameters, method(parameters, **settings)


def step(parameters, optimizer):
    optimizer.zero_grad()
    sum(np.sum(p * p) / 2 for p in parameters).backward()  # So each gradient equals its parameter.
    optimizer.step()


def values(parameters):
    return np.concatenate([p.data.reshape(-1) for p in parameters])


def test_adam_follows_the_paper():
    parameters, optimizer = problem(optim.Adam, lr=0.1, eps=1e-3)
    x, m, v = values(parameters), 0, 0
    for t in range(1, 6):
        m, v = 0.9 * m + 0.1 * x, 0.999 * v + 0.001 * x**2
        x = x - 0.1 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-3)
        step(parameters, optimizer)
    np.testing.assert_allclose(values(parameters), x, rtol=1e-12)


def test_a_parameter_without_a_gradient_keeps_its_own_count():
    (first, late), optimizer = problem(optim.Adam, lr=0.1)
    for _ in range(5):
        step([first], optimizer)
    assert late.item() == 0.5
    step([first, late], optimizer)
    assert late.item() == pytest.approx(0.4)  # Adam's first step is the rate.


@pytest.mark.parametrize("method", METHODS)
def test_float16_survives_zero_and_tiny_gradients(method):
    half, full = ([bb.Parameter(np.array([1, 0, 1e-4], np.float16).astype(dtype))] for dtype in (np.float16, float))
    for parameters in (half, full):
        step(parameters, method(parameters))
    assert values(half).dtype == np.float16
    np.testing.assert_allclose(values(half), values(full), rtol=1e-3, atol=1e-7)


def test_a_shared_parameter_is_updated_once():
    p = bb.Parameter(1.0)
    step([p], optim.SGD([p, p], lr=0.25))
    assert p.item() == 0.75


@pytest.mark.parametrize("method", METHODS)
def test_compiled_follows_eager_and_a_new_rate_never_retraces(method):
    eager, compiled = (problem(method, np.float32, weight_decay=0.1) for _ in range(2))
    fast = bb.compile(lambda: step(*compiled))
    for count in range(8):
        eager[1].lr = compiled[1].param_groups[0]["lr"] = 0.01 * count
        step(*eager)
        fast()
    assert len(fast.executables) == 1
    assert type(compiled[1].lr) is float and compiled[1].lr == 0.07
    assert values(compiled[0]).dtype == np.float32
    np.testing.assert_allclose(values(compiled[0]), values(eager[0]), rtol=1e-5)


def test_settings_changed_after_compiling_are_used():
    eager, compiled = (problem(optim.SGD, lr=0.1) for _ in range(2))
    fast = bb.compile(lambda: step(*compiled))
    for change in [{}, {"momentum": 0.9}, {"weight_decay": 0.5}, {"momentum": 0}, {"maximize": True}]:
        for _, optimizer in (eager, compiled):
            optimizer.param_groups[0].update(change)
        for _ in range(2):
            step(*eager)
            fast()
        np.testing.assert_allclose(values(compiled[0]), values(eager[0]), rtol=1e-12)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_state_follows_a_model_that_is_converted(compiled):
    converted, expected = problem(optim.Adam, np.float32), problem(optim.Adam)
    for parameter in converted[0]:
        parameter.data = parameter.data.astype(np.float64)
    run = bb.compile(step) if compiled else step
    for _ in range(4):
        run(*converted)
        step(*expected)
    np.testing.assert_allclose(values(converted[0]), values(expected[0]), rtol=1e-14)


def test_the_rate_can_be_an_argument_of_a_compiled_step():
    parameters, optimizer = problem(optim.SGD)

    @bb.compile
    def fast(rate):
        optimizer.lr = rate
        step(parameters, optimizer)

    for rate in (0.5, 0.25, 0.1):
        fast(rate)
    assert optimizer.lr == 0.1
    assert parameters[1].item() == pytest.approx(0.5 * 0.5 * 0.75 * 0.9)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_go_on_alike(method, duplicate):
    original = problem(method)
    step(*original)
    twin = duplicate(original)
    for each in (original, twin):
        step(*each)
    np.testing.assert_array_equal(values(twin[0]), values(original[0]))


@pytest.mark.parametrize("method", METHODS)
def test_loading_a_state_rewinds(method):
    parameters, optimizer = problem(method, lr=0.1, **({"momentum": 0.9} if method is optim.SGD else {}))
    step(parameters, optimizer)
    state, twins = optimizer.state_dict(), copy.deepcopy(parameters)
    step(parameters, optimizer)
    other = method(twins)
    other.load_state_dict(state)
    step(twins, other)
    np.testing.assert_array_equal(values(twins), values(parameters))


def test_a_state_that_does_not_fit_lists_everything_and_changes_nothing():
    parameters, optimizer = problem(optim.Adam)
    state = optimizer.state_dict()
    step(parameters, optimizer)
    before = optimizer.state_dict()
    del state["state"][1]["exp_avg"], state["param_groups"][0]["eps"]
    state["state"][0].update(exp_avg_sq=np.zeros(4), stray=1)
    state["state"][7], state["param_groups"][0]["lr"] = {}, -1
    with pytest.raises(ValueError) as caught:
        optimizer.load_state_dict(state)
    for part in ["[1]['exp_avg']", "'eps'", "(4,), expected (3,)", "stray", "state[7]", "lr must"]:
        assert part in str(caught.value)
    np.testing.assert_equal(optimizer.state_dict(), before)


def test_a_subclass_written_as_for_pytorch():
    class Signs(optim.Optimizer):
        def __init__(self, params, lr=0.25):
            super().__init__(params, {"lr": lr})

        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    self.state[p]["moves"] = self.state[p].get("moves", 0) + 1
                    p.data -= group["lr"] * np.sign(p.grad.data)

    parameters, optimizer = problem(Signs)
    step(parameters, optimizer)
    np.testing.assert_array_equal(values(parameters), [0.75, -1.75, 2.75, 0.25])
    other = Signs(parameters)
    other.load_state_dict(optimizer.state_dict())
    assert other.state[parameters[1]] == {"moves": 1}


P = bb.Parameter(np.ones(2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGD([]), "no parameters"),
        (lambda: optim.SGD(P), "list of parameters"),
        (lambda: optim.SGD([np.ones(2)]), "bb.Parameter"),
        (lambda: optim.SGD([P * 2]), "computed Variable"),
        (lambda: optim.SGD([{"params": [P]}, {"params": P}]), "more than one group"),
        (lambda: optim.Adam([{"params": P, "momentum": 0.9}]), "no setting 'momentum'"),
        (lambda: optim.Adam([{"params": P, "name": "head", "weightdecay": 0}]), "no setting 'weightdecay'"),
        (lambda: optim.SGD([P], lr=-1), "lr must be"),
        (lambda: optim.SGD([P], lr=float("nan")), "lr must be"),
        (lambda: optim.SGD([P], lr="1e-3"), "one real number"),
        (lambda: optim.SGD([P], nesterov=True), "nesterov needs"),
        (lambda: optim.Adam([P], betas=(0.9, 1.0)), r"\[0, 1\)"),
        (lambda: optim.Adam([P], capturable=True), "capturable"),
        (lambda: lr_scheduler.StepLR(optim.SGD([P]), 0), "step_size"),
        (lambda: lr_scheduler.SequentialLR(o := optim.SGD([P]), [lr_scheduler.StepLR(o, 1)], [2]), "one milestone"),
        (lambda: lr_scheduler.SequentialLR(optim.SGD([P]), [lr_scheduler.StepLR(optim.SGD([P]), 1)], []), "another"),
        (lambda: lr_scheduler.OneCycleLR(optim.SGD([P]), 0.1), "total_steps"),
        (lambda: lr_scheduler.OneCycleLR(optim.Adagrad([P]), 0.1, 10), "cycle_momentum=False"),
        (lambda: clip_grad_norm_(iter([]), 1.0), "no parameters"),
        (lambda: clip_grad_value_([P], -1.0), "at least 0"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


SCHEDULES = [
    (lambda o: lr_scheduler.StepLR(o, 2, 0.5), [1, 1, 0.5, 0.5, 0.25]),
    (lambda o: lr_scheduler.ExponentialLR(o, 0.5), [1, 0.5, 0.25, 0.125, 0.0625]),
    (lambda o: lr_scheduler.CosineAnnealingLR(o, 3), [1, 0.75, 0.25, 0, 0.25]),
    (lambda o: lr_scheduler.LambdaLR(o, lambda count: count / 4), [0, 0.25, 0.5, 0.75, 1]),
    (
        lambda o: lr_scheduler.OneCycleLR(o, 1, 5, pct_start=0.6, div_factor=2, final_div_factor=5),
        [0.5, 0.75, 1, 0.55, 0.1],
    ),
    (lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 1, 2), [1, 1, 0.5, 1, 0.5 + 0.5**1.5]),
    (
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o, 0.25, total_iters=3), lr_scheduler.CosineAnnealingLR(o, 3)], [3]
        ),
        [0.25, 0.5, 0.75, 1, 0.75, 0.25, 0],
    ),
]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("make", "expected"), SCHEDULES)
def test_schedules(make, expected, compiled):
    optimizer = optim.SGD([P], lr=1)
    schedule, rates = make(optimizer), []
    advance = bb.compile(lambda: schedule.step()) if compiled else schedule.step
    for _ in expected:
        rates.append(optimizer.lr)
        advance()
    assert rates == pytest.approx(expected)


@pytest.mark.parametrize(("make", "expected"), SCHEDULES)
def test_a_schedule_resumes(make, expected):
    schedule = make(optim.SGD([P], lr=1))
    schedule.step()
    schedule.step()
    optimizer = optim.SGD([P], lr=7)
    optimizer.load_state_dict(schedule.optimizer.state_dict())
    resumed = make(optimizer)
    resumed.load_state_dict(schedule.state_dict())
    assert optimizer.lr == pytest.approx(expected[2])
    resumed.step()
    assert optimizer.lr == pytest.approx(expected[3])


@pytest.mark.parametrize("compiled", [False, True])
def test_one_cycle_refuses_to_overrun(compiled):
    schedule = lr_scheduler.OneCycleLR(optim.SGD([P]), 0.1, 4)
    advance = bb.compile(lambda: schedule.step()) if compiled else schedule.step
    for _ in range(4):
        advance()
    with pytest.raises((ValueError, IndexError), match="all of its 4 steps"):
        advance()
    assert schedule.last_epoch == 4


def test_clipping():
    a, b, unused = bb.Parameter([0.0, 0.0]), bb.Parameter(0.0), bb.Parameter(0.0)
    a.grad, b.grad = np.array([3.0, -4.0]), 12.0
    assert clip_grad_norm_([a, b, a, unused], 6.5) == 13
    np.testing.assert_allclose(values([a.grad, b.grad]), [1.5, -2, 6], rtol=1e-6)
    clip_grad_value_([a, b], 1.75)
    np.testing.assert_allclose(values([a.grad, b.grad]), [1.5, -1.75, 1.75], rtol=1e-6)


def test_states_of_the_wrong_kind_are_refused():
    _, optimizer = problem(optim.Adam)
    with pytest.raises(ValueError, match="list of dicts"):
        optimizer.load_state_dict({"state": 3, "param_groups": [3]})
    schedule = lr_scheduler.StepLR(optimizer, 2)
    with pytest.raises(ValueError, match="invalid: gamma"):
        schedule.load_state_dict(schedule.state_dict() | {"gamma": "half", "last_epoch": 5})
    assert schedule.last_epoch == 0


def test_a_setting_in_capitals_is_not_taken_for_a_note():
    with pytest.raises(ValueError, match="no setting 'LR'"):
        optim.SGD([{"params": [bb.Parameter(np.ones(1))], "LR": 1}])


def test_a_plateau_is_remembered_across_a_save(tmp_path):
    _, optimizer = problem(optim.SGD, lr=1)
    first, second = (lr_scheduler.ReduceLROnPlateau(optimizer, patience=1) for _ in range(2))
    first.step(1.0), first.step(2.0)
    bb.save(first, tmp_path / "schedule")
    second.load_state_dict(bb.load(tmp_path / "schedule"))
    second.step(2.0)
    assert optimizer.lr == 0.1


def test_a_warm_up_resumes_though_it_is_made_after_the_optimizer_is_loaded():
    (_, first), (_, second) = problem(optim.SGD, lr=1), problem(optim.SGD)
    schedule = lr_scheduler.LinearLR(first, 0.5, total_iters=2)
    schedule.step()
    second.load_state_dict(first.state_dict())
    lr_scheduler.LinearLR(second, 0.5, total_iters=2).load_state_dict(schedule.state_dict())
    assert second.lr == 0.75


def test_adamw_stays_decoupled():
    _, optimizer = problem(optim.AdamW)
    optimizer.load_state_dict(problem(optim.Adam, weight_decay=0.1)[1].state_dict())
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


def test_a_resized_parameter_is_named_as_the_cause():
    parameters, optimizer = problem(optim.Adam)
    parameters[0].data = np.ones(5)
    with pytest.raises(ValueError, match=r"from shape \(3,\) to \(5,\)"):
        step(parameters, optimizer)


@pytest.mark.parametrize("clearer", ["model", "optimizer"])
def test_zeroing_leaves_a_parameter_of_an_untaken_branch_without_a_gradient(clearer):
    def run(wrap):
        model = bb.nn.ParameterList([bb.Parameter(np.ones(2)), bb.Parameter(np.ones(2))])
        optimizer = optim.SGD(model.parameters(), lr=0.5, weight_decay=1.0)

        @wrap
        def step(x):
            bb.cond(x > 0, lambda: model[0].sum() * x, lambda: model[1].sum() * x).backward()
            (model if clearer == "model" else optimizer).zero_grad(set_to_none=False)
            optimizer.step()

        step(np.array(1.0))
        return [each.data.tolist() for each in model], model[1].grad

    assert run(bb.compile) == run(lambda step: step) == ([[0.5, 0.5], [1, 1]], None)
