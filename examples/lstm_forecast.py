"""Forecast the chaotic Mackey–Glass series twelve steps ahead with an LSTM."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from rich.progress import track

import bibun as bb
from bibun import data, nn, optim

PAST, AHEAD = 40, 12


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 32, batch_first=True)
        self.head = nn.Linear(32, 1)

    def forward(self, history):
        outputs, _ = self.lstm(history[:, :, None])
        return self.head(outputs[:, -1])[:, 0]


def mackey_glass(length, delay=17):
    x = [1.2] * (delay + 1)
    for _ in range(length + 200):
        x.append(0.9 * x[-1] + 0.2 * x[-1 - delay] / (1 + x[-1 - delay] ** 10))
    return np.array(x[-length:], np.float32)


def windows(series):
    """Each stretch of history, and the value that comes AHEAD steps after its end."""
    spans = sliding_window_view(series, PAST + AHEAD)
    return spans[:, :PAST], spans[:, -1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--length", type=int, default=3000, help="of the training series")
    parser.add_argument("--figure", default="lstm_forecast.png")
    arguments = parser.parse_args()

    bb.seed(0)
    series = mackey_glass(arguments.length + 500)
    series = (series - series[:-500].mean()) / series[:-500].std()
    loader = data.DataLoader(data.ArrayDataset(*windows(series[:-500])), batch_size=32, shuffle=True, drop_last=True)
    model = Forecaster()
    optimizer = optim.Adam(model.parameters(), lr=1e-2)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs)

    @bb.compile
    def step(history, future):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(history), future).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    for _ in track(range(arguments.epochs), "training"):
        for history, future in loader:
            step(history, future)
        schedule.step()

    history, future = windows(series[-500:])
    with bb.no_grad():
        forecast = model(history).data
    for name, guess in [("the LSTM", forecast), ("the training mean", 0), ("the last value", history[:, -1])]:
        print(f"root mean square error of {name}: {np.sqrt(np.mean((guess - future) ** 2)):.3f}")

    figure = Figure(figsize=(10, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(future, label="held-out series")
    axes.plot(forecast, "--", label=f"forecast from {AHEAD} steps earlier")
    axes.set(xlabel="step", ylabel="standardised value")
    figure.legend(loc="outside upper center", ncols=2)
    figure.savefig(arguments.figure)
    print(f"saved {arguments.figure}")


if __name__ == "__main__":
    main()
