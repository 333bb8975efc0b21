"""Arguments, results, methods, threads and lifetimes."""

import collections
import copy
import dataclasses
import gc
import multiprocessing
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from systems import counts_functions

import bibun as bb
from bibun import nn, optim

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*fork.*:DeprecationWarning")
X = np.array([1.0, 2.0, 3.0])
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: np.ndarray
    scale: int


def test_arguments_in_any_layout(as_eager):
    def scenario(compile):
        function = compile(lambda x: x * 2 + 1)
        square = np.arange(9.0).reshape(3, 3)
        unaligned = np.ndarray((3, 3), float, bytearray(73), offset=1)
        others = np.broadcast_to(X, (3, 3)), np.arange(18.0).reshape(3, 6)[::-1, ::2], square.astype(">f8"), unaligned
        for x in (square.T, square, *others, np.zeros((0, 3)), np.array(2.0), np.float32(2), square.astype(np.uint8)):
            yield function(x)

    assert len(as_eager(scenario)[0]._tree.roots) == 5


def test_a_float_is_a_weak_input(as_eager):
    def scenario(compile):
        function = compile(lambda x, rate: (x * rate, x * (1 - rate), rate * 2, rate))
        for rate in (0.5, 0.25, -3.0, np.float64(2), np.float64(3)):
            yield function(X.astype(np.float32), rate)

    assert len(as_eager(scenario)[0]._tree.roots) == 2


def test_other_scalars_select_a_trace(as_eager):
    def scenario(compile):
        function = compile(lambda x, option=None: (x[:option] if type(option) is int else x * len(str(option)), option))
        for option in (1, 2, True, "abc", None, 1, 10**6, (1, 2)):
            yield function(X, option), function(X, option=option), function(X)

    as_eager(scenario)


def test_a_numpy_integer_is_an_input_unless_python_needs_it(as_eager):
    def scenario(compile):
        pick, head = compile(lambda x, i: x[i]), compile(lambda x, i: x[:i])
        for i in np.arange(3):
            yield pick(X, i), head(X, i)

    assert [len(each._tree.roots) for each in as_eager(scenario)] == [1, 3]


def test_nested_containers_in_and_out(as_eager):
    def scenario(compile):
        @compile
        def function(tree, batch, *, apply):
            total = apply(tree["a"][0]) + tree["b"].first * tree["b"].second + batch.x * batch.scale
            return {"pair": Pair(total, [total.sum(), None, "text"]), "ordered": collections.OrderedDict(z=np.ones(2))}

        for i in range(4):
            shift = X * i
            tree = {"a": [X + i], "b": Pair(X - i, 0.5 * i)}
            yield function(tree, Batch(X * i, 2), apply=lambda x, shift=shift: x + shift)

    assert len(as_eager(scenario)[0]._tree.roots) == 1


def test_an_instance_can_be_returned():
    function = bb.compile(lambda x: (Batch(x + 1, 3), types.SimpleNamespace(y=x * 2)))
    batch, namespace = function(X)
    assert (type(batch), batch.x.tolist(), batch.scale, namespace.y.tolist()) == (Batch, [2, 3, 4], 3, [2, 4, 6])


def test_the_order_of_a_dict_is_respected(as_eager):
    def scenario(compile):
        function = compile(lambda named: np.stack(list(named.values())))
        yield function({"a": X, "b": -X}), function({"b": -X, "a": X})

    as_eager(scenario)


def test_results_are_fresh_and_can_be_fed_back(as_eager):
    def scenario(compile):
        function = compile(lambda a, b: (a * 2 + b, np.zeros(2)))
        first, zeros = function(X, X)
        zeros += 1
        second = function(first, X)
        yield first, second, function(first, first), function(second[0], first)

    as_eager(scenario)


def test_results_and_gradients_go_to_the_callers_buffers():
    w = bb.Parameter(np.linspace(0, 1, 50_000))

    @bb.compile
    def step(x, out, gradient):
        w.grad = None
        y = w * x
        y.sum().backward()
        gradient[...] = w.grad.data
        return np.add(y.data, 1, out=out)

    x, out, gradient = np.full(w.shape, 2.0), np.empty(w.shape), np.empty(w.shape)
    assert step(x, out, gradient) is out
    np.testing.assert_allclose(out, w.data * 2 + 1)
    np.testing.assert_array_equal(gradient, x)
    buffer = w._grad
    step(x * 2, out, gradient)
    assert w._grad is buffer
    assert not step.executables[0].result_types  # All is written in place.


def test_a_write_into_a_read_only_argument_raises():
    function = bb.compile(lambda x: np.add(x, 1, out=x))
    x = X.copy()
    function(x)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        function(x)
    np.testing.assert_array_equal(x, X + 1)


def make_learner_class(compile):
    class Learner:
        def __init__(self, rate):
            self.model = nn.Linear(3, 1, dtype=np.float64)
            self.optimizer = optim.Adam(self.model.parameters(), lr=rate)

        @compile
        def step(self, x):
            self.optimizer.zero_grad()
            loss = (self.model(x) ** 2).sum()
            loss.backward()
            self.optimizer.step()
            return loss

    return Learner


def test_a_method_uses_each_instances_own_state(as_eager):
    def scenario(compile):
        kind = make_learner_class(compile)
        learners = [kind(0.1), kind(0.01)]
        for _ in range(3):
            yield (
                [each.step(X) for each in learners],
                [(each.model.weight, each.model.weight.grad) for each in learners],
            )
            learners.append(copy.deepcopy(learners[0]))

    assert len(as_eager(scenario)[0].executables) == 1


def test_a_method_does_not_keep_its_instance_alive():
    kind = make_learner_class(bb.compile)
    learner = kind(0.1)
    learner.step(X)
    references = weakref.ref(learner), weakref.ref(learner.model.weight)
    del learner
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_static_and_class_methods():
    class Maths:
        factor = 3
        double = bb.compile(staticmethod(lambda x: x * 2))
        scaled = bb.compile(classmethod(lambda cls, x: x * cls.factor))
        negative = bb.compile(np.negative)

    np.testing.assert_array_equal([Maths().double(X), Maths.scaled(X), Maths().negative(X)], [X * 2, X * 3, -X])


def test_it_inlines_inside_transforms():
    cube = bb.compile(lambda x: (x**3).sum())
    assert cube(X) == 36
    np.testing.assert_allclose(bb.grad(cube)(X), 3 * X**2)
    np.testing.assert_allclose(bb.compile(bb.grad(cube))(X), 3 * X**2)
    np.testing.assert_allclose(bb.vmap(cube)(X), X**3)
    assert len(cube.executables) == 1


def test_executables_lists_the_last_used_first():
    function = bb.compile(lambda x: x + 1)
    for ndim in (1, 2, 3, 2):
        function(np.ones((2,) * ndim))
    assert [each.tape.input_types[0].ndim for each in function.executables] == [2, 3, 1]


def test_threads_with_different_shapes():
    layer = nn.Linear(3, 2, dtype=np.float64)
    weight, bias = layer.weight.data.copy(), layer.bias.data.copy()
    function = bb.compile(lambda x: layer(x))

    def work(rows):
        for i in range(50):
            x = np.full((rows, 3), float(i))
            np.testing.assert_allclose(function(x).data, x @ weight.T + bias)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 7)))


def test_threads_lose_no_update():
    count = np.zeros(())
    function = bb.compile(lambda x: np.add(count, x.sum(), out=count))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: function(np.ones(1)), range(400)))
    assert count == 400


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
def test_a_forked_child_can_call_and_trace():
    function = bb.compile(lambda x: x.sum())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, X).result()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_equal((function(X), function(X[:2])), (6, 3)), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@bb.compile
def decorated(x):
    """Twice x."""
    return x * 2


def undecorated(x):
    return x * 3


def test_pickling_and_introspection():
    compiled = bb.compile(undecorated)
    compiled(X)
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(compiled))(X), X * 3)
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Twice x.")


@counts_functions
def test_a_discarded_function_frees_its_code_without_the_cycle_collector():
    gc.disable()
    try:
        data = np.ones(3)
        function = bb.compile(lambda x, data=data: x * data)
        function(X)
        references = weakref.ref(function._tree.roots[0].plan), weakref.ref(data)
        del function, data
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_only_a_function_can_be_compiled():
    with pytest.raises(TypeError, match="ndarray"):
        bb.compile(X)


def test_arrays_made_inside_can_take_traced_values(as_eager):
    def scenario(compile):
        @compile
        def function(x, index):
            x = np.asarray(x, dtype=np.float32)
            out = np.zeros((2, 3))
            out[0] = np.array([x[2], 1.0, x[0]])
            out[1, np.array([True, False, True])] += np.arange(5)[index]
            return out, np.full(2, x[1])

        yield function(X, np.array(1)), function(-X, np.array(4))

    assert len(as_eager(scenario)[0]._tree.roots) == 1


def test_ravel_is_a_view_only_where_numpys_is(as_eager):
    def scenario(compile):
        function = compile(lambda a: a.ravel().__isub__(1) * 1)
        for order in "FCF":
            a = np.ones((2, 3), order=order)
            yield function(a), a

    as_eager(scenario)


def test_a_compiled_module_keeps_its_methods():
    layer = nn.Linear(3, 2)
    assert [id(each) for each in bb.compile(layer).parameters()] == [id(layer.weight), id(layer.bias)]


ZERO_DIMENSIONAL = [
    *("z.astype('f')", "z.copy()", "np.copy(z)", "np.zeros_like(z)", "np.ones_like(z)", "np.full_like(z, 2)"),
    *("np.where(z > 0, z, 1)", "np.array(z, like=x)", "np.zeros((), like=x)", "z + 1", "-z"),
    *("z.sum()", "z.mean()", "np.clip(z, 0, 1)", "np.maximum(z, 0)", "z[()]", "z[...]", "x[0]", "x[0, ...]", "x @ x"),
    *("x[:1].reshape(())", "x[:1].squeeze()", "np.dot(x, x)", "np.take(x, 1)", "x.argmax()"),
    *("np.einsum('i,i', x, x)", "np.linalg.norm(x)", "np.round(z)", "x[z.astype(int)]", "z.T", "z.reshape(())"),
]


@pytest.mark.parametrize("expression", ZERO_DIMENSIONAL)
def test_a_0_d_result_is_an_array_or_a_scalar_as_in_numpy(expression, as_eager):
    def scenario(compile):
        make = eval(f"lambda x, z: {expression}")

        @compile
        def function(x, z):
            made = alias = make(x, z)
            made += 1
            return made, alias

        yield function(X.copy(), np.array(1.0)), function(X.copy(), np.float64(1.0))

    as_eager(scenario)


@pytest.mark.parametrize(("old", "new"), [(1, 1.0), (0.0, -0.0), (1, True)])
def test_an_equal_number_of_another_kind_in_a_long_list_is_seen(old, new):
    numbers = [old] * 20

    def f(x):
        return np.copysign(x, numbers[3]), x * np.array(numbers[3])

    compiled, x = bb.compile(f), np.ones(2, np.int8)
    compiled(x)
    numbers[3] = new
    for ours, theirs in zip(compiled(x), f(x), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("on_class", [False, True])
def test_a_new_attribute_is_seen_although_another_was_deleted(on_class):
    class Base:
        scale = 2

    class Settings(Base):
        unused = 0

    settings = Settings()
    settings.note = "unused"
    compiled = bb.compile(lambda x: x * settings.scale)
    assert compiled(np.ones(1)) == 2
    owner = Settings if on_class else settings
    delattr(owner, "unused" if on_class else "note")
    owner.scale = 3
    assert compiled(np.ones(1)) == 3


def test_a_row_picked_at_run_time_sees_a_later_write():
    w = bb.Parameter(np.arange(6.0).reshape(3, 2))

    @bb.compile
    def f(keys):
        row = w[np.argmin(keys)]
        w.data[...] += 1
        return row * 1

    assert f(np.array([3.0, 1, 2])).data.tolist() == [3, 4]


def test_the_arguments_of_a_first_call_are_freed_without_the_cycle_collector():
    compiled, x = bb.compile(lambda x: np.sin(x)), np.ones(5)
    watcher = weakref.ref(x)
    gc.disable()
    try:
        compiled(x)
        del x
        assert watcher() is None
    finally:
        gc.enable()


def test_listing_executables_compiles_nothing():
    state = {}

    @bb.compile
    def remember(x):
        state.setdefault("first", x * 1)

    remember(np.ones(3))
    assert remember._tree.roots and not remember.executables
