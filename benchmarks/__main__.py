"""Time bibun beside PyTorch and JAX, and print Markdown tables.

    python -m benchmarks                              the default suites
    python -m benchmarks steps -f all                 with torch.compile too
    python -m benchmarks steps -w mlp-s -f bibun -r 1 bibun alone on one workload
    python -m benchmarks generated --seed 7           a fresh sample of other models

A value is the median within a round, of the best round. A ratio is the best peer's value over bibun's.
The exit status is 1 if bibun fails on a case, or if any two contenders' results differ.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from benchmarks import processes, report
from benchmarks.frameworks import CONTENDERS
from benchmarks.suites import DEFAULT_SUITES, Suite, make_suites


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        help=f"all, or some of: {' '.join(make_suites(0, 0))}\n(default: {' '.join(DEFAULT_SUITES)})",
    )
    add("-w", "--workloads", nargs="+", metavar="START", help="only the cases whose names start so")
    add(
        "-f",
        "--frameworks",
        nargs="+",
        choices=["all", *CONTENDERS],
        metavar="NAME",
        default=[name for name in CONTENDERS if name != "torch-compile"],
        help=f"all, or some of: {' '.join(CONTENDERS)}\n(default: all but torch-compile, which takes minutes)",
    )
    add("-r", "--rounds", type=int, help="with two or more, each peer runs in both of its forms")
    add("-b", "--budget", type=float, help="seconds for one measurement")
    add("--seed", type=int, default=0, help="of the generated models")
    add("--count", type=int, default=16, help="how many models to generate")
    add("--json", type=Path, metavar="FILE", help="write the tables and every round here")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios here")
    return parser


def _run(title: str, suite: Suite, options: argparse.Namespace) -> report.Rounds:
    cases = [case for case in suite.cases if case.name.startswith(tuple(options.workloads or [""]))]
    names = [name for name in suite.contenders if {name, "all"} & set(options.frameworks)]
    rounds: report.Rounds = {case.name: {name: [] for name in names} for case in cases if names}
    for index in range((options.rounds or suite.rounds) if cases else 0):
        for name in names:
            print(f"{title}, round {index + 1}: {name}", file=sys.stderr)
            # torch.compile falls back to eager after eight recompilations of one function.
            isolated = suite.isolated or name == "torch-compile"
            results = processes.measure(cases, name, index % 2, options.budget or suite.budget, isolated)
            for case, result in zip(cases, results, strict=True):
                rounds[case.name][name].append(result)
    return rounds


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    suites = make_suites(options.seed, options.count)
    chosen = list(suites) if options.suites == ["all"] else options.suites or DEFAULT_SUITES
    if unknown := [name for name in chosen if name not in suites]:
        parser.error(f"there is no suite {unknown[0]}; choose among {', '.join(suites)}.")
    tables, everything, faulty = [], {}, False
    for title in chosen:
        suite = suites[title]
        rounds = _run(title, suite, options)
        if not rounds:
            continue
        everything[title] = rounds
        made = [report.tabulate(suite, comparison, rounds) for comparison in suite.comparisons]
        wanted = [
            table for table, each in zip(made, suite.comparisons, strict=True) if {*each.ours} & {*table.rows[0].values}
        ]
        for table in wanted or [table for table in made if table.rows[0].values][:1]:
            tables.append(table)
            print(report.markdown(table), end="\n\n")
        failures, disagreements = report.failures(rounds), report.disagreements(rounds)
        for line in [f"{case}: {name} fails with {reason}" for case, name, reason in failures] + disagreements:
            print(f"- {line}")
        print(end="\n" * bool(failures or disagreements), flush=True)
        faulty |= bool(disagreements) or any(name.startswith("bibun") for _, name, _ in failures)
        if options.json:
            summary = {"tables": [dataclasses.asdict(table) for table in tables], "rounds": everything}
            options.json.write_text(json.dumps(summary, indent=1))
    if not tables:
        parser.error("no case of these suites matches those workloads and frameworks.")
    if options.chart:
        report.chart(tables, options.chart)
    return int(faulty)


if __name__ == "__main__":
    sys.exit(main())
