"""Let SciPy's L-BFGS drive a network's parameters."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from rich.progress import Progress
from scipy.optimize import minimize

import bibun as bb
from bibun import models, nn
from bibun.nn.utils import parameters_to_vector, vector_to_parameters


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=500)
    parser.add_argument("--figure", default="lbfgs.png")
    arguments = parser.parse_args()

    bb.seed(0)
    x = np.linspace(-3, 3, 200)[:, None]
    y = np.sinc(x) + bb.random.normal(0, 0.02, x.shape)
    model = models.MLP([1, 16, 16, 1], nn.Tanh).to(np.float64)  # A line search needs float64's precision.
    parameters = list(model.parameters())

    @bb.compile
    def loss_and_gradient(vector):
        vector_to_parameters(vector, parameters)
        model.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        return loss.data, parameters_to_vector(parameter.grad for parameter in parameters).data

    with Progress() as progress:
        task = progress.add_task("L-BFGS", total=arguments.iterations)
        result = minimize(
            loss_and_gradient,
            parameters_to_vector(parameters).data,
            jac=True,
            method="L-BFGS-B",
            callback=lambda _: progress.advance(task),
            options={"maxiter": arguments.iterations},
        )
    vector_to_parameters(result.x, parameters)  # The last point tried need not be the best.
    print(f"root mean square error {np.sqrt(result.fun):.4f} after {result.nit} iterations; the noise is 0.02")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(x, y, ".", label="data")
    axes.plot(x, model(x).data, label="network")
    axes.set(xlabel="x", ylabel="y")
    axes.legend()
    figure.savefig(arguments.figure)
    print(f"saved {arguments.figure}")


if __name__ == "__main__":
    main()
