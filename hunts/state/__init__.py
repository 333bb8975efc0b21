"""Random programs over Python state, with changes between calls: compiled against eager.

Run `python -m hunts.state --count 20000 --jobs 2`. `writing` composes a program from `fragments/`, `running` executes
it, `observing` records all that a user could see, `checks` compares two runs, and `workers` survives crashes.
"""
