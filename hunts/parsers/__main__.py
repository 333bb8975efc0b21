"""python -m hunts.parsers [--count N] [--seed S] [--only NAME]"""

import argparse
import sys
import tempfile
from pathlib import Path

from hunts.parsers import HUNTS, limits, run

parser = argparse.ArgumentParser(description="Fuzz the readers, and try their limits.")
parser.add_argument("--count", type=int, default=3000, help="inputs for each hunt")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--only", default="", help="run the hunts whose names hold this, or 'limits'")
options = parser.parse_args()

failed = False
plan = [(hunt, range(options.seed, options.seed + options.count)) for hunt in HUNTS]
for hunt, seeds in [*plan, (limits.limits, range(len(limits.CASES)))]:
    if options.only in hunt.__name__:
        with tempfile.TemporaryDirectory() as folder:
            outcomes, faults = run(hunt, seeds, Path(folder))
        print(f"{hunt.__name__}: {outcomes['read']} read, {outcomes['refused']} refused, {len(faults)} faults")
        print("".join(f"  {fault}\n" for fault in faults[:12]), end="", flush=True)
        failed |= bool(faults)
sys.exit(failed)
