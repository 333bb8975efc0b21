"""The problems in complex numbers. JAX runs the examples' own functions, with `scan` for their loops."""

import numpy as np

from benchmarks.scientific.problems import PROBLEMS, Problem, example

STEPS, DT = 10, 0.004
film, retrieval, flow = example("thin_film"), example("phase_retrieval"), example("navier_stokes", DT=DT)


def film_on_jax():
    import jax

    own = example("thin_film", np=jax.numpy)

    def mean_reflectance(thicknesses, indices, wavelengths):
        start = jax.numpy.tile(np.eye(2, dtype=complex), (len(wavelengths), 1, 1))
        layers = (thicknesses, indices)
        total, _ = jax.lax.scan(
            lambda total, layer: (own.through_layer(total, *layer, wavelengths), None), start, layers
        )
        return own.reflectance_of(total).mean()

    return mean_reflectance


def retrieval_on_jax():
    import jax

    return example("phase_retrieval", np=jax.numpy).misfit


def flow_on_jax():
    import jax

    own, fft = example("navier_stokes", np=jax.numpy, DT=DT), jax.numpy.fft

    def misfit(vorticity, observed):
        spectrum = jax.lax.fori_loop(0, STEPS, lambda _, spectrum: own.step(spectrum), fft.rfft2(vorticity))
        return ((fft.irfft2(spectrum) - observed) ** 2).sum()

    return misfit


PROBLEMS["thin_film"] = Problem(
    film.mean_reflectance, film_on_jax, lambda size: film.make_problem(*size), (8, 40), (100, 2000)
)
PROBLEMS["phase_retrieval"] = Problem(
    retrieval.misfit, retrieval_on_jax, lambda size: retrieval.make_problem(np.random.default_rng(0), size)[:3], 32, 256
)
PROBLEMS["navier_stokes"] = Problem(
    lambda vorticity, observed: flow.misfit(vorticity, observed, STEPS),
    flow_on_jax,
    lambda size: (flow.vortices(size), flow.vortices(size).T.copy()),
    32,
    256,
)
