"""Random user programs: compiled against eager, and derivatives against float64 differences.

Run `python -m hunts.programs --count 50000 --jobs 2`. `writing` makes a program's source from a seed, `running` gives
that source its surroundings, `rounding` says which differences are no fault, and `checks` compares.
"""
