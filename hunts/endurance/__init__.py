"""Long and rough use, and the limits: `python -m hunts.endurance [--count N] [--seed S] [CHECK ...]`.

Each check runs in a process of its own, with 4 GB of address space and a time limit, so that a crash, a hang or a
leak is counted like any other fault. `--count` is the number of steps, and the other sizes follow from it.
"""
