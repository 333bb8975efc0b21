"""Runs the checks that are named, or all, and prints what each counted."""

import argparse
import sys

from hunts.endurance.running import CHECKS, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(CHECKS)}")
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.checks) - CHECKS.keys():
        parser.error(f"there is no check named {', '.join(unknown)}")
    # A busy machine would make the check of time fail, so it runs only when named.
    names, faults = options.checks or [name for name in CHECKS if name != "time_growth"], 0
    for name in names:
        passed, output = run(name, options.count, options.seed)
        faults += not passed
        print(f"{name}: {'' if passed else 'FAULT '}{output}", flush=True)
    print(f"{len(names)} checks, {faults} faults")
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
