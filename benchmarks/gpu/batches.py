"""Many small problems at once: curve fits, ODE trajectories, and an ensemble of networks.

A contender takes their number, and gives a function that does the work and returns NumPy arrays to compare.
"""

import functools
import itertools

import numpy as np

from benchmarks import fitting
from benchmarks.timing import median_seconds

FITS_A_CALL = 2**17
TOLERANCE, END = 1e-8, 10.0
WIDTHS, BATCH, RATE, STEPS = (16, 64, 64, 4), 32, 1e-3, 32

# Dormand and Prince's pair. The last stage is at the new point, and so begins the next step.
STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


def placed(array, device):
    import bibun as bb

    return bb.Variable(array, requires_grad=False).to(device).data


def fits_on_bibun(count, device="cuda"):
    import bibun as bb

    y = placed(fitting.spectra(count), device)

    def fit():
        result = bb.fit(fitting.model, fitting.X, y, fitting.START)
        return [*result.values.values(), *result.stderr.values()]

    return fit


def fits_on_jax(count):
    import jax
    import lineax

    # Optimistix's default is a QR factoring, which a GPU does for one spectrum after another.
    one = fitting.with_optimistix(linear_solver=lineax.Normal(lineax.Cholesky()))
    y = jax.device_put(fitting.spectra(count))
    many = jax.jit(lambda y: jax.lax.map(one, y, batch_size=min(FITS_A_CALL, count)))
    return lambda: [column for each in jax.device_get(many(y)) for column in each.T]


def predation(y, rates, xp=np):
    return xp.stack([rates[0] * y[0] - rates[1] * y[0] * y[1], rates[3] * y[0] * y[1] - rates[2] * y[1]])


def populations(count):
    return np.array([1.5, 1.0, 3.0, 1.0]) * np.random.default_rng(0).uniform(0.7, 1.3, (count, 4))


def trajectories_on_bibun(count, device="cuda"):
    import bibun as bb

    def solve(rates):
        def attempt(state):
            t, y, slope, step = state
            step, slopes = np.minimum(step, END - t), [slope]
            for weights in STAGES:
                new = y + step * sum(weight * each for weight, each in zip(weights, slopes, strict=True))
                slopes.append(predation(new, rates))
            error = step * sum(weight * each for weight, each in zip(ERROR, slopes, strict=True))
            size = np.sqrt(np.mean((error / (TOLERANCE + TOLERANCE * np.maximum(abs(y), abs(new)))) ** 2))
            after = [np.where(size <= 1, *pair) for pair in ((t + step, t), (new, y), (slopes[-1], slope))]
            return *after, step * np.clip(0.9 * size**-0.2, 0.2, 10)

        start = np.float64(0), np.ones(2), predation(np.ones(2), rates), np.float64(0.01)
        return bb.while_loop(lambda state: state[0] < END, attempt, start)[1]

    rates, many = placed(populations(count), device), bb.compile(bb.vmap(solve))
    return lambda: list(np.asarray(many(rates)).T)


def trajectories_on_jax(count):
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    term = diffrax.ODETerm(lambda t, y, rates: predation(y, rates, jnp))
    options = {"stepsize_controller": diffrax.PIDController(TOLERANCE, TOLERANCE), "adjoint": diffrax.ForwardMode()}

    def solve(rates):
        return diffrax.diffeqsolve(term, diffrax.Dopri5(), 0, END, 0.01, jnp.ones(2), rates, **options).ys[0]

    rates, many = jax.device_put(populations(count)), jax.jit(jax.vmap(solve))
    return lambda: list(np.asarray(many(rates)).T)


def ensemble(count):
    """Each network's weights and biases; and some batches, in which each network has examples of its own."""
    random = np.random.default_rng(0)
    shapes = [(n, shape) for n, m in itertools.pairwise(WIDTHS) for shape in ((n, m), (m,))]
    weights = [(random.uniform(-1, 1, (count, *shape)) / n**0.5).astype(np.float32) for n, shape in shapes]
    inputs = random.standard_normal((4, count, BATCH, WIDTHS[0]), np.float32)
    return weights, [(x, x[..., : WIDTHS[-1]].argmax(axis=-1).astype(np.int32)) for x in inputs]


def logits(weights, x, relu):
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = relu(x @ weight + bias)
    return x @ weights[-2] + weights[-1]


def training(step, batches):
    def train():
        for number in range(STEPS):
            losses = step(*batches[number % len(batches)])
        return [np.asarray(losses)]

    return train


def networks_on_bibun(count, device="cuda"):
    import bibun as bb
    from bibun import optim
    from bibun.nn import functional

    weights, batches = ensemble(count)
    parameters = [bb.Parameter(placed(each, device)) for each in weights]
    optimizer = optim.Adam(parameters, lr=RATE)

    def loss(weights, x, labels):
        return functional.cross_entropy(logits(weights, x, functional.relu), labels)

    @bb.compile
    def step(x, labels):
        optimizer.zero_grad()
        losses = bb.vmap(loss)(parameters, x, labels)
        losses.sum().backward()
        optimizer.step()
        return losses.data

    return training(step, [[placed(each, device) for each in batch] for batch in batches])


def networks_on_jax(count):
    import jax
    import optax

    jax.config.update("jax_enable_x64", False)
    jax.config.update("jax_default_matmul_precision", "highest")
    weights, batches = jax.device_put(ensemble(count))
    optimizer = optax.adam(RATE)
    state = weights, jax.vmap(optimizer.init)(weights)

    def loss(weights, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits(weights, x, jax.nn.relu), labels).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    @jax.vmap
    def update(state, x, labels):
        value, gradients = jax.value_and_grad(loss)(state[0], x, labels)
        changes, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], changes), moments), value

    def step(x, labels):
        nonlocal state
        state, losses = update(state, x, labels)
        return losses

    return training(step, batches)


BATCHES = {
    "fits": (1_000_000, fits_on_bibun, fits_on_jax),
    "trajectories": (100_000, trajectories_on_bibun, trajectories_on_jax),
    "networks": (1000, networks_on_bibun, networks_on_jax),
}
CONTENDERS = ("bibun", "jax", "cpu")


def prepare(contender, name, count=None):
    """The means of the first call's results; and a function that times a later call."""
    usual, ours, theirs = BATCHES[name]
    make = {"bibun": ours, "jax": theirs, "cpu": functools.partial(ours, device="cpu")}[contender]
    work = make(count or usual)
    return [float(each.mean()) for each in work()], lambda: [median_seconds(work, [()], 0.3)]
