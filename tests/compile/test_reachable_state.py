"""Whatever a function can reach is tracked or guarded."""

import collections
import contextvars
import dataclasses
import functools
import numbers
import sys
import types
import warnings
import weakref

import numpy as np
import pytest

import bibun as bb

pytestmark = pytest.mark.filterwarnings("error")
X = np.array([1.0, 2.0, 3.0])
SHARED = None


def in_closure(value):
    def change(new):
        nonlocal value
        value = new

    return lambda x: x * value, change


def in_global(value):
    def change(new):
        global SHARED
        SHARED = new

    change(value)
    return lambda x: x * SHARED, change


def in_attribute_of(make):
    def place(value):
        holder = make()
        holder.scale = value
        return lambda x: x * holder.scale, functools.partial(setattr, holder, "scale")

    return place


def in_item_of(make, key):
    def place(value):
        container = make()
        container[key] = value
        return lambda x: x * container[key], functools.partial(container.__setitem__, key)

    return place


class Plain:
    def times(self, x):
        return x * self.scale

    __call__ = times


class Slotted:
    __slots__ = ("scale",)


class Hidden:
    @property
    def scale(self):
        return self.__secret

    @scale.setter
    def scale(self, value):
        self.__secret = value


class Forwarding:
    def __init__(self):
        vars(self)["inner"] = Plain()

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)


def through(wrap):
    def place(value):
        holder = Plain()
        holder.scale = value
        return wrap(holder), functools.partial(setattr, holder, "scale")

    return place


def through_proxy(holder):
    proxy = weakref.proxy(holder)
    return lambda x: x * proxy.scale


def through_mapping_proxy(holder):
    proxy = types.MappingProxyType(vars(holder))
    return lambda x: x * proxy["scale"]


def through_helper(holder):
    @functools.wraps(holder.times)
    @bb.no_grad()
    def helper(x):
        return holder.times(x)

    return lambda x: sum(helper(x) for _ in range(2))


def through_compiled(holder):
    inner = bb.compile(holder.times)
    return lambda x: inner(x) + 1


def in_default(value):
    def function(x, scale=value):
        return x * scale

    return function, lambda new: setattr(function, "__defaults__", (new,))


def in_keyword_default(value):
    def function(x, *, scale=value):
        return x * scale

    return function, lambda new: function.__kwdefaults__.update(scale=new)


def in_partial(value):
    function = functools.partial(lambda unit, x, scale: x * scale * unit, np.ones(3), scale=value)
    return function, lambda new: function.keywords.update(scale=new)


def in_nested_tuple(value):
    Pair = collections.namedtuple("Pair", "first second")
    box = [Pair(1, (value,))]
    return lambda x: x * box[0].second[0], lambda new: box.__setitem__(0, Pair(1, (new,)))


def in_base_class(value):
    base = type("Base", (), {"scale": value})
    instance = type("Derived", (base,), {})()
    return lambda x: x * instance.scale, functools.partial(setattr, base, "scale")


def hiding_class_attribute(value):
    instance = type("Base", (), {"scale": value})()
    return lambda x: x * instance.scale, functools.partial(setattr, instance, "scale")


def in_context_variable(value):
    setting = contextvars.ContextVar("scale")
    setting.set(value)
    return lambda x: x * setting.get(), setting.set


def in_module_imported_inside(value):
    module = sys.modules["compile_test_settings"] = types.ModuleType("compile_test_settings")
    module.scale = value

    def function(x):
        import compile_test_settings

        return x * compile_test_settings.scale

    return function, functools.partial(setattr, module, "scale")


def in_custom_function(value):
    settings = [value]

    class Scale(bb.Function):
        def forward(self, x):
            return x * settings[0]

    return lambda x: Scale()(x), functools.partial(settings.__setitem__, 0)


PLACES = {
    **{
        place.__name__: place
        for place in (
            *(in_closure, in_global, in_default, in_keyword_default, in_partial, in_nested_tuple, in_base_class),
            *(hiding_class_attribute, in_context_variable, in_module_imported_inside, in_custom_function),
        )
    },
    **{kind.__name__: in_attribute_of(kind) for kind in (Plain, Slotted, Hidden, Forwarding, types.SimpleNamespace)},
    "class": in_attribute_of(lambda: type("Settings", (), {})),
    "module": in_attribute_of(lambda: types.ModuleType("settings")),
    "function attribute": in_attribute_of(lambda: lambda: None),
    **{kind.__name__: in_item_of(kind, "scale") for kind in (dict, collections.OrderedDict, collections.UserDict)},
    "list": in_item_of(lambda: [0, 0], 1),
    "long list": in_item_of(lambda: [0] * 100, 50),
    "deque": in_item_of(lambda: collections.deque([0, 0]), 1),
    "bound method": through(lambda holder: holder.times),
    "callable object": through(lambda holder: holder),
    "computed name": through(lambda holder: lambda x: x * getattr(holder, "".join(["sca", "le"]))),
    "constant name": through(lambda holder: lambda x: x * getattr(holder, "scale", 1)),
    **{
        wrap.__name__: through(wrap)
        for wrap in (through_proxy, through_mapping_proxy, through_helper, through_compiled)
    },
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_changed_value_is_used(place, as_eager):
    def scenario(compile):
        function, change = place(2)
        function = compile(function)
        yield function(X)
        array = np.array([1.0, 0.5, 4.0])
        for value in (3, 2, 0.25, array, array + 1, array):
            change(value)
            yield function(X)
        array *= 10
        yield function(X)

    as_eager(scenario)


def test_a_replaced_helper_or_method_is_used(as_eager):
    def scenario(compile):
        class Model:
            def apply(self, x):
                return helper(x)

        model, helper = Model(), lambda x: x + 1
        function = compile(lambda x: model.apply(x))
        yield function(X)
        helper = np.square
        yield function(X)
        Model.apply = lambda self, x: -x
        yield function(X)
        model.apply = np.sqrt
        yield function(X)

    as_eager(scenario)


def test_a_container_may_grow_between_calls(as_eager):
    def scenario(compile):
        terms, names, flags = [X], {}, set()
        function = compile(lambda x: x + sum(terms) + names.get("shift", 0) + ("on" in flags))
        for change in (lambda: terms.append(X * 2), lambda: names.update(shift=5), lambda: flags.add("on"), terms.pop):
            yield function(X)
            change()
        yield function(X)

    as_eager(scenario)


def test_state_that_the_code_does_not_name_causes_no_trace():
    class Trainer(bb.nn.Module):
        def __init__(self):
            self.layer, self.history, self.epoch = bb.nn.Linear(3, 1), [], 0

        @bb.compile
        def step(self, x):
            self.zero_grad()
            return self.layer(x).sum()

    trainer = Trainer()
    for _ in range(20):
        trainer.history.append(trainer.step(X.astype(np.float32)).item())
        trainer.epoch += 1
    assert len(Trainer.step._tree.roots) == 2  # The second is for a history that is known to grow.


def test_a_global_that_shares_its_name_with_an_attribute_causes_no_trace():
    namespace = {"mean": 0}
    function = bb.compile(eval("lambda x: x.mean()", namespace))
    for namespace["mean"] in range(3):
        assert function(X) == 2
    assert len(function._tree.roots) == 1


def test_hand_written_momentum(as_eager):
    def scenario(compile):
        w, m = bb.Parameter(X.copy()), np.zeros(3)

        @compile
        def step():
            nonlocal m
            w.grad = None
            (w**2).sum().backward()
            m *= 0.9
            m += w.grad.data
            w.data -= 0.1 * m

        for _ in range(4):
            yield step(), w, m, w.grad

    assert len(as_eager(scenario)[0]._tree.roots) == 1


def test_rebinding_holds_and_leaves_the_old_array_alone(as_eager):
    @dataclasses.dataclass
    class Carry:
        h: np.ndarray

    def scenario(compile):
        w, state = bb.Parameter(X.copy()), types.SimpleNamespace(h=None, pair=(X * 1, X * 2), total=0.0, carry=Carry(X))

        @compile
        def step(x):
            h = x * w if state.h is None else state.h * w
            state.h, state.pair = h.detach(), (state.pair[1], state.pair[0] + x)
            state.total += x.sum()
            state.last, state.carry = x, Carry(state.carry.h * 2)
            w.data = w.data * 0.5

        for i in range(5):
            before, x = w.data, X + i
            step(x)
            yield state.h, state.pair, state.total, state.last is x, state.carry.h, w, before

    assert len(as_eager(scenario)[0]._tree.roots) <= 3


def test_state_made_on_first_use(as_eager):
    def scenario(compile):
        rng, state = np.random.default_rng(0), {}

        @compile
        def step(x):
            if not state:
                state.update(w=bb.Parameter(rng.normal(size=x.shape)), m=np.zeros(x.shape), scale=float(x.max()))
            w = state["w"]
            w.grad = None
            ((w * x / state["scale"]) ** 2).sum().backward()
            state["m"] += w.grad.data
            w.data -= 0.1 * state["m"]

        for _ in range(4):
            yield step(X), state["w"], state["m"]

    (step,) = as_eager(scenario)
    assert [segment.cut for segment in step.last_path] == [None]


def test_a_layer_may_note_its_input_and_its_shape(as_eager):
    class Flatten:
        def __call__(self, x):
            self.shape, self.input = x.shape, x
            return x.reshape(-1)

    def scenario(compile):
        layer = Flatten()
        function = compile(lambda x: (layer(x) * 2).reshape(layer.shape))
        for rows in (2, 2, 1) * 12:
            yield function(np.ones((rows, 3))), layer.shape

    assert len(as_eager(scenario)[0].executables) == 2


VIEWS = {
    "slices": lambda base: (base[:4], base[2:]),
    "transpose": lambda base: (base.reshape(2, 3), base.reshape(2, 3).T),
    "reversed": lambda base: (base[::-1], base[1:3]),
    "columns": lambda base: (base.reshape(3, 2)[:, 0], base.reshape(3, 2)[:, 1]),
    "same": lambda base: (base, base),
    "0-d": lambda base: (base[2, ...], base),
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("captured", [True, False])
def test_a_write_shows_through_every_view(views, captured, as_eager):
    def scenario(compile):
        def body(a, b):
            before = b * 1
            a += 1
            b *= 2
            return before, a * 1, b * 1

        base = np.arange(6.0)
        pair = [each.copy() for each in views(base)]
        function = compile(lambda: body(*pair)) if captured else functools.partial(lambda f: f(*pair), compile(body))
        yield function()
        for _ in range(2):
            pair[:] = views(base)
            yield function(), function(), base

    as_eager(scenario)


def test_parameters_may_be_views_of_one_flat_vector(as_eager):
    def scenario(compile):
        flat = np.arange(9.0) / 9
        w, b = bb.Parameter(flat[:6].reshape(3, 2)), bb.Parameter(flat[6:8])

        @compile
        def step(x):
            w.grad = b.grad = None
            np.tanh(x @ w + b).sum().backward()
            flat[:8] -= 0.1 * np.concatenate([w.grad.data.reshape(-1), b.grad.data])

        for _ in range(3):
            yield step(X), flat, w, b

    as_eager(scenario)


def test_a_stored_view_of_state_stays_a_view(as_eager):
    def scenario(compile):
        state = types.SimpleNamespace(buffer=np.zeros(4), head=np.zeros(2))
        function = compile(lambda: setattr(state, "head", state.buffer[:2]))
        function()
        state.buffer += 1
        yield state.head

    as_eager(scenario)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.arange(12.0).reshape(3, 4).T,
        lambda: np.arange(24.0).reshape(4, 6)[::-1, ::2],
        lambda: np.arange(12.0).reshape(4, 3).astype(">f8"),
        lambda: np.ndarray((4, 3), float, bytearray(97), offset=1),
        lambda: np.arange(12.0).reshape(4, 3).view(type("Tagged", (np.ndarray,), {})),
    ],
    ids=["transposed", "strided", "big-endian", "unaligned", "subclass"],
)
def test_state_in_any_layout_is_updated_in_place(make):
    state, expected = make(), np.array(make(), float)

    @bb.compile
    def step(x):
        state[1:] += x

    for _ in range(3):
        step(X)
        expected[1:] += X
    np.testing.assert_array_equal(state, expected)
    assert len(step._tree.roots) == 1


def test_a_captured_data_set_is_an_input(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(3e5).reshape(-1, 3))
    data = np.load(tmp_path / "data.npy", mmap_mode="r")[:, :2]
    function = bb.compile(lambda rows: data[rows].sum())
    assert function(np.array([0, 2])) == 0 + 1 + 6 + 7
    assert all(node.params["value"].size < 10 for node in function.executables[0].tape.nodes if "value" in node.params)


def test_contents_that_python_reads_are_guarded(as_eager):
    def scenario(compile):
        count, mask, table = np.array(2), np.array([True, False, True]), np.array(["a", "b"])

        @compile
        def function(x):
            return x[mask] * len(range(count)) * float(np.sqrt(count)) + (table[0] == "a")

        for change in (lambda: count.fill(3), lambda: mask.fill(True), lambda: table.fill("b"), lambda: None):
            yield function(X)
            change()

    as_eager(scenario)


def test_a_changing_float_becomes_an_input(as_eager):
    def scenario(compile):
        settings = types.SimpleNamespace(rate=1.0)
        function = compile(lambda x: x * (settings.rate / 2))
        for settings.rate in np.linspace(0, 1, 30).tolist():
            yield function(X.astype(np.float32))

    assert len(as_eager(scenario)[0]._tree.roots) == 2


@pytest.mark.parametrize("kind", [int, float])
def test_repeated_tracing_warns_once_with_the_name_and_the_remedy(kind):
    settings = types.SimpleNamespace(count=0)
    function = bb.compile(lambda x: x * len(str(settings.count)[: len(range(int(settings.count)))]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for settings.count in map(kind, range(12)):
            np.testing.assert_array_equal(function(X), function.__wrapped__(X))
    (warning,) = caught
    assert "settings.count" in str(warning.message)
    assert "only in arithmetic" in str(warning.message)
    assert warning.filename == __file__


def test_isinstance_answers_as_it_does_eagerly(as_eager):
    def scenario(compile):
        kinds = (np.ndarray, float, np.floating, numbers.Real, bb.Variable)
        yield compile(lambda x, s: (np.isscalar(x), np.isscalar(s), np.diag(x).trace()))(X, 0.5)
        yield compile(lambda x, s: [[isinstance(each, kind) for kind in kinds] for each in (x, s, x.sum())])(X, 0.5)

    as_eager(scenario)


def test_counters_that_only_share_a_name_with_something_used_cause_no_warning():
    class Trainer:
        def __init__(self):
            self.w, self.step, self.steps, self.data, self.rate = bb.Parameter(X.copy()), 0, 0, [], 1.0
            self.optimizer = bb.optim.Adam([self.w])

        @bb.compile
        def train(self):
            self.optimizer.zero_grad()
            (self.w * self.rate).sum().backward()
            self.optimizer.step()

    trainer = Trainer()
    for i in range(20):
        trainer.train()
        trainer.step, trainer.steps, trainer.rate = i, i, i / 2
    np.testing.assert_array_equal(trainer.w.grad.data, 9)
    assert len(Trainer.train._tree.roots) <= 3


@pytest.mark.parametrize("use", [lambda n: {1: 5}.get(n, 0), lambda n: len(f"{n}"), lambda n: len(str(n))])
@pytest.mark.parametrize("kind", [int, float])
def test_a_changing_number_that_is_a_key_or_text_stays_guarded(use, kind, as_eager):
    def scenario(compile):
        settings = types.SimpleNamespace()
        function = compile(lambda x: x * use(settings.number))
        for settings.number in map(kind, (0, 100, 1, 20)):
            yield function(X)

    as_eager(scenario)


@pytest.mark.parametrize("make", [Plain, Slotted, lambda: lambda: None, lambda: types.ModuleType("state")])
def test_an_attribute_made_on_first_use_is_made_once(make, as_eager):
    def scenario(compile):
        holder = make()

        @compile
        def function(x):
            holder.scale = holder.scale * 2 if hasattr(holder, "scale") else x
            return holder.scale

        yield [function(X) for _ in range(4)]

    as_eager(scenario)


def test_a_module_first_imported_by_the_function_is_tracked(tmp_path, monkeypatch):
    (tmp_path / "compile_test_late.py").write_text("import numpy\nscale = numpy.ones(3)\n")
    monkeypatch.syspath_prepend(tmp_path)

    @bb.compile
    def function(x):
        from compile_test_late import scale

        return x * scale

    function(X)
    sys.modules["compile_test_late"].scale.fill(2)
    np.testing.assert_array_equal(function(X), X * 2)


def test_a_constructor_reached_through_an_instance_is_guarded(as_eager):
    def scenario(compile):
        class Box:
            def __init__(self, value):
                self.value = value * scale

        scale = 2
        box = Box(X)
        function = compile(lambda: type(box)(box.value).value)
        yield function()
        scale = 3
        yield function()

    as_eager(scenario)


def test_a_queue_of_recent_inputs(as_eager):
    def scenario(compile):
        recent = collections.deque([np.zeros(3), np.ones(3)], maxlen=2)
        function = compile(lambda x: (recent.append(x * 2), recent[0] + recent[1])[1])
        yield [function(X + i) for i in range(4)], list(recent)

    assert len(as_eager(scenario)[0]._tree.roots) == 1


def test_the_arrays_of_a_library_object_are_guarded(as_eager):
    interpolate = pytest.importorskip("scipy.interpolate")

    def scenario(compile):
        spline = interpolate.CubicSpline([0.0, 1.0, 2.0], [1.0, 3.0, 2.0])
        function = compile(lambda x: x * spline(0.5))
        yield function(X)
        spline.c *= 2
        yield function(X)

    as_eager(scenario)
