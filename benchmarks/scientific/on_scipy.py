"""The problems in SciPy's functions. JAX has its own versions of them."""

import numpy as np
import scipy.sparse

from benchmarks.scientific.problems import PROBLEMS, Problem, example

mixture, beam = example("mixture_model"), example("beam_design")


def mixture_on_jax():
    import jax

    own = example("mixture_model", np=jax.numpy, log_softmax=jax.nn.log_softmax)

    def negative_log_likelihood(parameters, data):
        weights, means, covariances = own.unpack(parameters, data.shape[1])
        terms = jax.vmap(jax.scipy.stats.multivariate_normal.logpdf, (None, 0, 0))(data, means, covariances)
        return -jax.scipy.special.logsumexp(weights[:, None] + terms, 0).mean()

    return negative_log_likelihood


def beam_arguments(size):
    """After the mesh comes what JAX's solver needs: the pattern in CSR, and each entry's place in that."""
    mesh = beam.make_mesh(*size)
    first, n = mesh.free[0], len(mesh.free)
    kept = np.flatnonzero((mesh.rows >= first) & (mesh.columns >= first))
    places, slots = np.unique((mesh.rows[kept] - first) * n + mesh.columns[kept] - first, return_inverse=True)
    pattern = scipy.sparse.csr_array((np.ones(len(places)), np.divmod(places, n)))
    rest = kept, slots, pattern.indices.astype(np.int32), pattern.indptr.astype(np.int32)
    return np.random.default_rng(0).uniform(0.2, 0.8, size), mesh, rest


def beam_on_jax():
    import jax
    from jax.experimental.sparse.linalg import spsolve

    jnp, bell = jax.numpy, np.exp(-0.5 * (np.arange(-3, 4) / 0.8) ** 2)

    def compliance(design, mesh, pattern):
        kept, slots, indices, pointers = pattern
        blurred = jnp.pad(design, 3, "symmetric")
        for kernel in (bell[None], bell[:, None]):
            blurred = jax.scipy.signal.convolve2d(blurred, kernel / bell.sum(), "valid")
        values = jnp.outer(1e-6 + blurred**beam.PENALTY, beam.ELEMENT).ravel()
        load = mesh.load[mesh.free]
        return load @ spsolve(jax.ops.segment_sum(values[kept], slots, len(indices)), indices, pointers, load)

    return compliance


PROBLEMS["mixture_model"] = Problem(
    mixture.negative_log_likelihood,
    mixture_on_jax,
    lambda size: mixture.make_problem(np.random.default_rng(0), *size)[:2],
    (300, 3, 2),
    (20_000, 10, 8),
)
PROBLEMS["beam_design"] = Problem(
    lambda design, mesh, pattern: beam.compliance(design, mesh), beam_on_jax, beam_arguments, (12, 4), (120, 40)
)
