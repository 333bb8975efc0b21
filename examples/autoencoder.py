"""Train a variational autoencoder on Fashion-MNIST, and draw new clothes from it.

python examples/autoencoder.py [FOLDER]
"""

import numpy as np
from fashion_mnist import read_arguments
from matplotlib.figure import Figure
from rich.progress import track

import bibun as bb
from bibun import data, models, nn, optim

LATENT = 8


def main():
    arguments, training_set, test_set = read_arguments(__doc__, epochs=5, figure="autoencoder.png")
    bb.seed(0)
    encoder, decoder = models.MLP([784, 256, 2 * LATENT]), models.MLP([LATENT, 256, 784])
    optimizer = optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=2e-3)

    @bb.compile
    def step(images):
        optimizer.zero_grad()
        pixels = images.reshape(-1, 784)
        encoded = encoder(pixels)
        mean, log_variance = encoded[:, :LATENT], encoded[:, LATENT:]
        code = mean + np.exp(log_variance / 2) * bb.random.standard_normal(mean.shape, np.float32)
        reconstruction = nn.functional.binary_cross_entropy_with_logits(decoder(code), pixels, reduction="sum")
        divergence = np.sum(mean**2 + np.exp(log_variance) - 1 - log_variance) / 2
        loss = (reconstruction + divergence) / len(pixels)
        loss.backward()
        optimizer.step()
        return loss

    loader = data.DataLoader(training_set, batch_size=100, shuffle=True)
    for epoch in range(1, arguments.epochs + 1):
        losses = [step(images).item() for images, _ in track(loader, f"epoch {epoch}", transient=True)]
        print(f"epoch {epoch}: negative evidence lower bound {np.mean(losses):.1f}")

    originals = test_set[:12][0].reshape(-1, 784)
    codes = {
        "Their reconstructions": encoder(originals)[:, :LATENT],
        "New samples": bb.random.standard_normal((len(originals), LATENT), np.float32),
    }
    rows = {"Test images": originals} | {name: nn.functional.sigmoid(decoder(z)).data for name, z in codes.items()}
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(3), rows.items(), strict=True):
        axes.imshow(np.hstack(images.reshape(-1, 28, 28)), cmap="gray_r")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(arguments.figure)
    print(f"saved {arguments.figure}")


if __name__ == "__main__":
    main()
