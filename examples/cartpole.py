"""Learn to balance a pole on a cart by REINFORCE, with many carts side by side."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from rich.progress import track

import bibun as bb
from bibun import models, nn, optim

CARTS, HORIZON, DISCOUNT = 32, 200, 0.99


def advance(state, right):
    """The cart and pole of Barto, Sutton and Anderson, 20 ms later."""
    _, speed, angle, spin = state.T
    push = (np.where(right, 10, -10) + 0.05 * spin**2 * np.sin(angle)) / 1.1
    turn = (9.8 * np.sin(angle) - np.cos(angle) * push) / (0.5 * (4 / 3 - 0.1 * np.cos(angle) ** 2 / 1.1))
    return state + 0.02 * np.stack([speed, push - 0.05 * turn * np.cos(angle) / 1.1, spin, turn], axis=1)


def play(act):
    """One episode for each cart: its states, its actions, and whether it was still up at each step."""
    state, up, record = bb.random.uniform(-0.05, 0.05, (CARTS, 4)), np.ones(CARTS, bool), []
    for _ in range(HORIZON):
        seen = state.astype(np.float32)
        right = act(seen)
        record.append((seen, right, up))
        state = np.where(up[:, None], advance(state, right), state)
        up = up & (abs(state[:, 0]) < 2.4) & (abs(state[:, 2]) < np.radians(12))
    return [np.array(column, np.float32) for column in zip(*record, strict=True)]


def advantages(up):
    """How much longer each cart stayed up than the others that were up at that step, discounted."""
    returns = (1 - DISCOUNT ** np.cumsum(up[::-1], axis=0)[::-1]) / (1 - DISCOUNT)
    excess = up * (returns - returns.sum(1, keepdims=True) / np.maximum(up.sum(1, keepdims=True), 1))
    return excess / (excess[up > 0].std() + 1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--figure", default="cartpole.png")
    arguments = parser.parse_args()

    bb.seed(0)
    policy = models.MLP([4, 32, 1], nn.Tanh)
    optimizer = optim.Adam(policy.parameters(), lr=0.02)

    @bb.compile
    def act(states):
        with bb.no_grad():
            return bb.random.random(CARTS) < nn.functional.sigmoid(policy(states)[:, 0])

    @bb.compile
    def learn(states, actions, advantage):
        optimizer.zero_grad()
        surprise = nn.functional.binary_cross_entropy_with_logits(policy(states)[..., 0], actions, reduction="none")
        np.mean(surprise * advantage).backward()
        optimizer.step()

    lengths = []
    for _ in track(range(arguments.rounds), "learning"):
        states, actions, up = play(act)
        learn(states, actions, advantages(up))
        lengths.append(up.sum(axis=0))
    print(f"the pole stayed up for {lengths[0].mean():.0f} steps at first, and {lengths[-1].mean():.0f} at the end")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.mean(lengths, axis=1), label="mean")
    axes.fill_between(range(len(lengths)), *np.percentile(lengths, [10, 90], axis=1), alpha=0.2, label="middle 80%")
    axes.set(xlabel="round", ylabel=f"steps balanced, of {HORIZON}")
    axes.legend()
    figure.savefig(arguments.figure)
    print(f"saved {arguments.figure}")


if __name__ == "__main__":
    main()
