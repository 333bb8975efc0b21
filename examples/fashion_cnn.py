"""Train a convolutional network on Fashion-MNIST, with batch normalisation, dropout and a one-cycle schedule.

    python examples/fashion_cnn.py [FOLDER]

The training loop is the one in fashion_mnist.py.
"""

from fashion_mnist import plot, read_arguments, train

import bibun as bb
from bibun import data, nn, optim


def stage(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def main():
    arguments, training_set, test_set = read_arguments(__doc__, epochs=3, figure="fashion_cnn.png")
    bb.seed(0)
    model = nn.Sequential(
        stage(1, 16),
        stage(16, 32),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(128, 10),
    )
    loader = data.DataLoader(training_set, batch_size=100, shuffle=True)
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=arguments.epochs * len(loader))
    plot(*train(model, optimizer, loader, test_set, arguments.epochs, schedule), test_set, arguments.figure)


if __name__ == "__main__":
    main()
