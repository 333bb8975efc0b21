"""Times ODEs and their gradients at equal accuracy: `python -m benchmarks.odes [names]`.

Each contender gets its loosest tolerance that is within 1e-5 of each state's scale, or within 1e-4 of the gradient's
norm, and its fastest method. The gradient is that of a sum of squares, in the logarithms of the parameters. `--fit`
fits Robertson's rates to noisy data instead, against lmfit with `odeint`.
"""

import argparse
import functools
import json
import statistics
import time
import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import odeint, solve_ivp

from benchmarks.processes import on_one_core
from benchmarks.timing import least_seconds

TOLERANCES = 10 ** -np.arange(2, 12.5, 0.5)


def lotka_volterra(y, p, join):
    return [p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]]


def robertson(y, p, join):
    slow, fast, back = p[0] * y[0], p[1] * y[1] * y[1], p[2] * y[1] * y[2]
    return [back - slow, slow - back - fast, fast]


def van_der_pol(y, p, join):
    return [y[1], p[0] * (1 - y[0] * y[0]) * y[1] - y[0]]


def hires(y, p, join):
    bound = p[6] * y[5] * y[7] - (p[7] + p[8] + p[1]) * y[6]
    return [
        -p[0] * y[0] + p[1] * y[1] + p[2] * y[2] + p[9],
        p[0] * y[0] - (p[1] + p[2]) * y[1],
        -(p[0] + p[2]) * y[2] + p[1] * y[3] + p[4] * y[4],
        p[2] * y[1] + p[0] * y[2] - (p[3] + p[1]) * y[3],
        -(p[0] + p[4]) * y[4] + p[1] * (y[5] + y[6]),
        -p[6] * y[5] * y[7] + p[3] * y[3] + p[0] * y[4] - p[1] * y[5] + p[5] * y[6],
        bound,
        -bound,
    ]


def brusselator(y, p, join):
    u, v, diffusion = y[:32], y[32:], p[2] * 33**2
    wide_u, wide_v = join([np.ones(1), u, np.ones(1)]), join([np.full(1, 3.0), v, np.full(1, 3.0)])
    exchange = u * u * v - p[1] * u
    return join(
        [
            p[0] - u + exchange + diffusion * (wide_u[2:] - 2 * u + wide_u[:-2]),
            diffusion * (wide_v[2:] - 2 * v + wide_v[:-2]) - exchange,
        ]
    )


class Case(NamedTuple):
    slope: Any
    start: Any
    parameters: Any
    times: np.ndarray
    is_stiff: bool = True


CASES = {
    "lotka-volterra": Case(lotka_volterra, [1.0, 1.0], [1.5, 1.0, 3.0, 1.0], np.linspace(0, 10, 21), False),
    "robertson": Case(robertson, [1.0, 0.0, 0.0], [0.04, 3e7, 1e4], np.append(0, np.logspace(-3, 5, 20))),
    "van-der-pol": Case(van_der_pol, [2.0, 0.0], [1000.0], np.linspace(0, 3000, 7)),
    "hires": Case(
        hires,
        [1.0, 0, 0, 0, 0, 0, 0, 0.0057],
        [1.71, 0.43, 8.32, 0.69, 0.035, 0.69, 280.0, 0.69, 0.69, 0.0007],
        np.linspace(0, 321.8122, 21),
    ),
    "brusselator": Case(
        brusselator,
        np.append(1 + np.sin(2 * np.pi * np.arange(1, 33) / 33), np.full(32, 3.0)),
        [1.0, 3.0, 0.02],
        np.linspace(0, 10, 21),
    ),
}


def by_odeint(case, p, rtol, atol):
    slope = lambda y, _: case.slope(y, p, np.concatenate)  # noqa: E731
    return odeint(slope, case.start, case.times, rtol=rtol, atol=atol, mxstep=10**6)


def differences(case, p, rtol, scale, step):
    def loss(p):
        return np.sum(np.square(by_odeint(case, p, rtol, rtol * scale / 100) / scale))

    return np.array([loss(p * (1 + step * e)) - loss(p * (1 - step * e)) for e in np.eye(len(p))]) / (2 * step) / p


# Each contender yields ways to solve and to differentiate. A way takes rtol, and gives a function of the parameters.


def with_odeint(case, scale):
    yield "solve", lambda rtol: lambda p: by_odeint(case, p, rtol, rtol * scale / 100)
    for step in (1e-3, 1e-4):
        yield "gradient", lambda rtol, step=step: lambda p: differences(case, p, rtol, scale, step)


def with_bibun(case, scale):
    import bibun as bb

    def solve(p, rtol):
        def slope(t, y):
            return case.slope(y, p, np.concatenate)

        method, span = "BDF" if case.is_stiff else "RK45", (0, case.times[-1])
        return solve_ivp(slope, span, case.start, method, case.times, rtol=rtol, atol=rtol * scale / 100).y.T

    gradient = bb.grad(lambda p, rtol: np.sum(np.square(solve(p, rtol) / scale)))
    for task, function in (("solve", bb.compile(solve)), ("gradient", bb.compile(gradient))):
        yield task, lambda rtol, function=function: lambda p: function(p, rtol)


def with_diffrax(case, scale):
    import jax

    jax.config.update("jax_enable_x64", True)
    import diffrax
    import jax.numpy as jnp

    def solve(method, p, rtol):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, p: jnp.asarray(case.slope(y, p, jnp.concatenate))),
            method,
            0.0,
            case.times[-1],
            None,
            jnp.asarray(case.start),
            p,
            saveat=diffrax.SaveAt(ts=case.times),
            stepsize_controller=diffrax.PIDController(rtol, rtol * scale / 100),
            adjoint=diffrax.ForwardMode(),
            max_steps=10**5,
            throw=False,
        ).ys

    for method in [diffrax.Kvaerno5()] if case.is_stiff else [diffrax.Tsit5(), diffrax.Dopri8()]:
        states = functools.partial(solve, method)
        gradient = jax.jacfwd(lambda p, rtol, states=states: jnp.sum(jnp.square(states(p, rtol) / scale)))
        for task, function in (("solve", jax.jit(states)), ("gradient", jax.jit(gradient))):
            yield task, lambda rtol, function=function: lambda p: np.asarray(function(p, rtol))


def with_casadi(case, scale):
    import casadi

    y, p = casadi.SX.sym("y", len(case.start)), casadi.SX.sym("p", len(case.parameters))
    slope = case.slope(y * scale, p, lambda parts: casadi.vertcat(*parts))
    equations = {"x": y, "p": p, "ode": (casadi.vertcat(*slope) if isinstance(slope, list) else slope) / scale}
    method = {} if case.is_stiff else {"linear_multistep_method": "adams", "nonlinear_solver_iteration": "functional"}

    def way(task, is_forward, rtol):
        options = {"reltol": rtol, "abstol": rtol / 100, "max_num_steps": 10**6, "disable_internal_warnings": True}
        integrator = casadi.integrator("states", "cvodes", equations, 0, case.times, options | method)
        given = casadi.MX.sym("p", len(case.parameters))
        states = integrator(x0=np.array(case.start) / scale, p=given)["xf"]
        if task == "solve":
            result = (states * np.tile(scale[:, None], len(case.times))).T
        elif is_forward:
            result = casadi.jtimes(casadi.sumsqr(states), given, casadi.DM.eye(len(case.parameters)))
        else:
            result = casadi.gradient(casadi.sumsqr(states), given)
        function = casadi.Function("result", [given], [result])
        return lambda p: function(p).full()

    for task, is_forward in (("solve", False), ("gradient", True), ("gradient", False)):
        yield task, functools.partial(way, task, is_forward)


CONTENDERS = {"bibun": with_bibun, "diffrax": with_diffrax, "casadi": with_casadi, "odeint": with_odeint}


def measure(contender, name):
    """The seconds of each task, where some tolerance is accurate enough."""
    case, p = CASES[name], np.array(CASES[name].parameters)
    states = by_odeint(case, p, 1e-13, 1e-16)
    scale = np.abs(states).max(axis=0)
    gradient = differences(case, p, 1e-13, scale, 2e-5) * p
    errors = {
        "solve": lambda found: np.max(np.abs(found - states) / scale) / 1e-5,
        "gradient": lambda found: np.linalg.norm(np.ravel(found) * p - gradient) / np.linalg.norm(gradient) / 1e-4,
    }
    seconds = {}
    for task, way in CONTENDERS[contender](case, scale):
        for rtol in TOLERANCES.tolist():
            try:
                is_accurate = errors[task]((function := way(rtol))(p)) <= 1
            except RuntimeError:
                continue
            if is_accurate:
                seconds[task] = min(least_seconds(functools.partial(function, p), 0.2), seconds.get(task, np.inf))
                break
    return seconds


def fit_robertson():
    import lmfit

    import bibun as bb

    case, scale = CASES["robertson"], np.array([1, 3.6e-5, 1])

    def by_solve_ivp(t, k1, k2, k3):
        def slope(t, y):
            return robertson(y, (k1, k2, k3), None)

        return (solve_ivp(slope, (0, t[-1]), case.start, "LSODA", t[::3], rtol=1e-6, atol=1e-10).y.T / scale).ravel()

    def plainly(t, k1, k2, k3, rtol=1.49012e-8):
        return (by_odeint(case, (k1, k2, k3), rtol, 1e-4 * rtol) / scale).ravel()

    t, names, times, hits = np.repeat(case.times, 3), ("k1", "k2", "k3"), {"bibun": [], "lmfit": []}, {}
    model = lmfit.Model(plainly, param_names=names)
    for name in names:
        model.set_param_hint(name, min=0)
    fits = {
        "bibun": lambda y, start: (
            bb.fit(by_solve_ivp, t, y, start, bounds=dict.fromkeys(names, (0, np.inf))).parameters
        ),
        "lmfit": lambda y, start: [*model.fit(y, t=t, **dict(zip(names, start, strict=True))).best_values.values()],
    }
    for rng in map(np.random.default_rng, range(20)):
        y = plainly(t, *case.parameters) + rng.normal(0, 0.01, len(t))
        start = case.parameters * np.exp(rng.uniform(-1, 1, 3))
        best = lmfit.minimize(
            lambda q, y=y: plainly(t, *np.exp([*q.valuesdict().values()]) * case.parameters, 1e-12) - y,
            lmfit.create_params(a=0.01, b=0.01, c=0.01),
            epsfcn=1e-6,
        )
        for name, fit in fits.items():
            began = time.process_time()
            found = fit(y, start)
            times[name].append(time.process_time() - began)
            excess = np.sum(np.square(plainly(t, *found, 1e-12) - y)) - best.chisqr
            hits[name] = hits.get(name, 0) + (excess < 0.01 * best.redchi)  # Within a tenth of a standard error.
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, each in times.items():
        print(f"{name}: the optimum on {hits[name]} of 20; median {medians[name] * 1e3:.2f} ms; first {each[0]:.2f} s")
    print(f"{medians['lmfit'] / medians['bibun']:.1f} times as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--only", choices=CONTENDERS, help="measure one contender, in this process")
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.fit:
        return fit_robertson()
    if options.only:
        return print(json.dumps({name: measure(options.only, name) for name in options.names}))
    found = {contender: on_one_core(__spec__.name, "--only", contender, *options.names) for contender in CONTENDERS}
    print(f"| Microseconds | {' | '.join(CONTENDERS)} | Ratio to the best peer |\n|{'---|' * (len(CONTENDERS) + 2)}")
    ratios = []
    for name in options.names:
        for task in ("solve", "gradient"):
            own, *peers = times = [found[contender][name].get(task, np.inf) for contender in CONTENDERS]
            ratios.append(min(peers) / own)
            print(f"| {name}, {task} | {' | '.join(f'{x * 1e6:,.0f}' for x in times)} | {ratios[-1]:.1f}× |")
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.1f}×")


if __name__ == "__main__":
    main()
