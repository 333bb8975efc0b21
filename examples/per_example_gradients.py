"""Find the example that pulls hardest on a network's weights, from one gradient for each example."""

import numpy as np

import bibun as bb

OUTLIER = 7


def loss(weights, x, y):
    """The loss of one example."""
    first, bias, second = weights
    return (np.tanh(x @ first + bias) @ second - y) ** 2


def per_example_gradients(weights, xs, ys):
    return bb.vmap(bb.grad(loss), in_axes=(None, 0, 0))(weights, xs, ys)


def make_problem(rng, size):
    weights = rng.normal(0, 0.25, (16, 32)), rng.normal(0, 0.1, 32), rng.normal(0, 0.2, 32)
    xs = rng.normal(size=(size, 16))
    ys = np.sin(xs[:, 0])
    ys[OUTLIER] += 20
    return weights, xs, ys


def main():
    weights, xs, ys = make_problem(np.random.default_rng(0), 64)
    gradients = bb.compile(per_example_gradients)(weights, xs, ys)
    norms = np.sqrt(sum(np.sum(each.reshape(len(xs), -1) ** 2, axis=1) for each in gradients))
    print(f"example {norms.argmax()} has a gradient of norm {norms.max():.1f}; the median is {np.median(norms):.1f}")
    return norms


if __name__ == "__main__":
    main()
