"""Train a small GPT on the characters of a text, and let it write.

    python examples/character_gpt.py [TEXT_FILE]

Without a file, it reads the Python language reference that comes with Python.
"""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from rich.progress import track

import bibun as bb
from bibun import models, nn, optim

CONTEXT, BATCH = 64, 16


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--length", type=int, default=480, help="of the sample, in characters")
    arguments = parser.parse_args()

    reference = re.sub(r"[\s*=+|-]{2,}|\n", " ", " ".join(topics.values()))  # Without its rules and tables' borders.
    text = arguments.file.read_text("utf-8-sig") if arguments.file else reference
    if len(text) <= CONTEXT:
        parser.error(f"the text has {len(text)} characters, but needs more than {CONTEXT}")
    alphabet, tokens = np.unique([ord(character) for character in text], return_inverse=True)

    bb.seed(0)
    size = {"vocab_size": len(alphabet), "n_positions": CONTEXT, "n_embd": 64, "n_layer": 2, "n_head": 4}
    model = models.GPT2(**size, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=arguments.steps)

    @bb.compile
    def step():
        spans = tokens[bb.random.integers(len(tokens) - CONTEXT, size=(BATCH, 1)) + np.arange(CONTEXT + 1)]
        optimizer.zero_grad()
        logits = model(spans[:, :-1])
        loss = nn.functional.cross_entropy(logits.reshape(BATCH * CONTEXT, -1), spans[:, 1:].reshape(-1))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        return loss

    losses = [step().item() for _ in track(range(arguments.steps), "training")]
    print(f"loss fell from {losses[0]:.2f} to {np.mean(losses[-50:]):.2f} nats a character\n")

    # The model sees CONTEXT characters at most, so each part is prompted with the end of the one before.
    half = CONTEXT // 2
    written = tokens[:half]
    while len(written) < arguments.length:
        part = model.generate(written[-half:], half, do_sample=True, temperature=0.7)
        written = np.concatenate([written, part[half:]])
    print("".join(map(chr, alphabet[written[: arguments.length]])))


if __name__ == "__main__":
    main()
