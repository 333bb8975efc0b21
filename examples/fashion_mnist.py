"""Train a 784-128-10 network on Fashion-MNIST, with the whole step compiled.

    python examples/fashion_mnist.py [FOLDER]

FOLDER holds the four IDX files. Without it they are downloaded and checked.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from rich.progress import track

import bibun as bb
from bibun import data, nn, optim


def train(model, optimizer, loader, test_set, epochs, schedule=None):
    """Returns the test accuracy after each epoch, and the last predictions."""

    @bb.compile
    def step(images, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        if schedule is not None:
            schedule.step()
        return loss

    @bb.compile
    def predict(images):
        with bb.no_grad():
            return model(images).data

    accuracies = []
    for epoch in range(1, epochs + 1):
        model.train()
        losses = [step(*batch).item() for batch in track(loader, f"epoch {epoch}", transient=True)]
        model.eval()
        predicted = np.concatenate([predict(images).argmax(1) for images, _ in data.DataLoader(test_set, 250)])
        accuracies.append(np.mean(predicted == test_set.targets))
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}, test accuracy {accuracies[-1]:.2%}")
    return accuracies, predicted


def plot(accuracies, predicted, test_set, path):
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[2, 3])
    curve = left.subplots()
    curve.plot(range(1, len(accuracies) + 1), 100 * np.array(accuracies), "o-")
    curve.set(xlabel="epoch", ylabel="test accuracy (%)")
    curve.locator_params("x", integer=True)
    right.suptitle("Predictions, with mistakes in red")
    for axes, image, label, guess in zip(
        right.subplots(3, 6).flat, test_set.data, test_set.targets, predicted, strict=False
    ):
        axes.imshow(image[0], cmap="gray_r")
        axes.set_title(test_set.classes[guess], fontsize=9, color="black" if guess == label else "red")
        axes.set_axis_off()
    figure.savefig(path)
    print(f"saved {path}")


def read_arguments(description, epochs, figure):
    """The command line, then the training and test sets that it names."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="holds the IDX files; by default they are downloaded")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--figure", default=figure)
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        return arguments, data.FashionMNIST(arguments.folder), data.FashionMNIST(arguments.folder, train=False)
    except (OSError, ValueError) as error:
        parser.error(str(error))


def main():
    arguments, training_set, test_set = read_arguments(__doc__, epochs=8, figure="fashion_mnist.png")
    bb.seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = optim.Adam(model.parameters(), lr=1e-3)
    loader = data.DataLoader(training_set, batch_size=64, shuffle=True)
    plot(*train(model, optimizer, loader, test_set, arguments.epochs), test_set, arguments.figure)


if __name__ == "__main__":
    main()
