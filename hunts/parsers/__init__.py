"""Feeds whole and damaged input to every reader. Each must give the right result, or a `ValueError` that says why not.

A hunt is a function of a seed and a scratch folder. It returns "read" or "refused", and raises on a fault.
"""

import warnings
from collections import Counter

from hunts.parsers import formulas, jcamp, stored, tables

HUNTS = [
    tables.table_among_notes,
    tables.table_with_one_slip,
    tables.wrecked_text,
    jcamp.whole_jcamp,
    jcamp.damaged_jcamp,
    formulas.whole_formula,
    formulas.damaged_formula,
    stored.damaged_checkpoint,
    stored.damaged_npz,
    stored.damaged_fit_result,
    stored.damaged_images,
]


def run(hunt, seeds, folder):
    """The count of each outcome, and a line for each fault."""
    outcomes, faults = Counter(), []
    for seed in seeds:
        try:
            with warnings.catch_warnings(action="error"):
                outcomes[hunt(seed, folder)] += 1
        except Exception as error:
            faults.append(f"{hunt.__name__}, seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    return outcomes, faults
