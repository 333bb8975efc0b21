"""The benchmarks in JAX: `jit` of the whole step, donated state, and data that is already on the device.

Variant 0 dispatches in the calling thread and pools by reshaping; variant 1 has the default dispatch and
`reduce_window`.
"""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import with_arrays

to_numpy = np.asarray


def to_array(x):
    # The defaults stay at 32 bits, which is faster, until a float64 array asks for more.
    if x.dtype == np.float64:
        jax.config.update("jax_enable_x64", True)
    return jnp.array(x)


def _configure(contender):
    jax.config.update("jax_cpu_enable_async_dispatch", contender.variant == 1)
    jax.config.update("jax_enable_x64", False)


def _features(x, pairs, variant):
    x = x.transpose(0, 2, 3, 1)
    for weight, bias in pairs:
        x = lax.conv_general_dilated(x, weight, (1, 1), "VALID", dimension_numbers=("NHWC", "OIHW", "NHWC"))
        x = jax.nn.relu(x + bias)
        if variant == 0:
            half = x.shape[1] // 2
            x = x[:, : 2 * half, : 2 * half].reshape(len(x), half, 2, half, 2, -1).max(axis=(2, 4))
        else:
            x = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return x.transpose(0, 3, 1, 2)


def _program(workload, contender):
    """The model, a pure training step, and the state that the step starts from."""
    _configure(contender)
    toolkit = with_arrays.Toolkit(
        jnp, jax.nn, lax.scan, jax.jvp, functools.partial(_features, variant=contender.variant)
    )
    predict = with_arrays.build(workload.model, toolkit)
    weights = [*with_arrays.lay_out(workload.weights()).items()]
    names, rate = [name for name, _ in weights], workload.rate

    def model(parameters, x):
        return predict(dict(zip(names, parameters, strict=True)), x)

    def loss_of(parameters, x, y):
        if workload.model.classifies:
            return -jnp.take_along_axis(jax.nn.log_softmax(model(parameters, x)), y[:, None], axis=1).mean()
        return ((model(parameters, x) - y) ** 2).mean()

    def sgd(state, x, y):
        loss, gradients = jax.value_and_grad(loss_of)(state[0], x, y)
        return (jax.tree.map(lambda p, g: p - rate * g, state[0], gradients),), loss

    def adam(state, x, y):
        parameters, means, squares, count = state
        loss, gradients = jax.value_and_grad(loss_of)(parameters, x, y)
        count += 1
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)
        size, scale = rate / (1 - 0.9**count), (1 - 0.999**count) ** -0.5
        parameters = jax.tree.map(
            lambda p, m, v: p - size * m / (jnp.sqrt(v) * scale + 1e-8), parameters, means, squares
        )
        return (parameters, means, squares, count), loss

    parameters = [to_array(x) for _, x in weights]
    if workload.optimizer == "SGD":
        return model, sgd, (parameters,)
    means, squares = ([to_array(np.zeros_like(x)) for _, x in weights] for _ in range(2))
    return model, adam, (parameters, means, squares, to_array(np.zeros((), workload.dtype)))


def _stateful(update, state):
    update = jax.jit(update, donate_argnums=0)

    def run(x, y):
        nonlocal state
        state, loss = update(state, x, y)
        return loss.block_until_ready()

    return run


def step(workload, contender):
    model, update, state = _program(workload, contender)
    if not workload.inference:
        return _stateful(update, state)
    infer = jax.jit(model)
    return lambda x, y: infer(state[0], x).block_until_ready()


def loop(workload, contender, steps):
    _, update, state = _program(workload, contender)

    def many(state, x, y):
        return lax.fori_loop(0, steps, lambda _, carry: update(carry[0], x, y), (state, jnp.zeros((), x.dtype)))

    return _stateful(many, state)


def example(module, make, contender):
    """Run the example's own text, with JAX standing in for NumPy and bibun."""
    _configure(contender)
    names = ("grad", "value_and_grad", "hessian", "jvp", "vmap")
    module.np, module.bb = jnp, SimpleNamespace(scan=lax.scan, **{name: getattr(jax, name) for name in names})
    function = jax.jit(make(module, module.bb))
    return lambda *arguments: jax.block_until_ready(function(*arguments))
