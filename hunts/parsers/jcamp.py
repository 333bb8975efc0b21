"""JCAMP-DX files in each of the format's encodings, from a writer of our own."""

import itertools
import random

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from hunts.parsers.tables import read

_SQUEEZED, _DIFFERENCE = ("@ABCDEFGHI", "@abcdefghi"), ("%JKLMNOPQR", "%jklmnopqr")


def _lettered(value, letters):
    digits = str(abs(value))
    return letters[value < 0][int(digits[0])] + digits[1:]


def _encoded(values, form):
    if form in ("plain", "packed"):
        return "".join(f" {value}" if form == "plain" else f"{value:+}" for value in values)
    tokens = [_lettered(value, _SQUEEZED) for value in values]
    if "difference" in form:
        tokens[1:] = [_lettered(after - before, _DIFFERENCE) for before, after in itertools.pairwise(values)]
    if "repeat" not in form:
        return "".join(tokens)
    counts = [(token, len(list(run))) for token, run in itertools.groupby(tokens)]
    return "".join(token + (_lettered(count, [" STUVWXYZs"]) if count > 1 else "") for token, count in counts)


def random_jcamp(seed):
    """The lines of the header and of the data, x and y."""
    choose, rng = random.Random(seed).choice, np.random.default_rng(seed)
    count, per_line = choose([25, 100, 301]), choose([4, 10, 17])
    form = choose(["plain", "packed", "squeezed", "squeezed repeat", "difference", "difference repeat"])
    steps = np.repeat(np.rint(rng.normal(0, choose([1, 50, 1e6]), count)), choose([1, 1, 3, 14]))[:count]
    y = (np.cumsum(steps) if choose([True, False]) else steps).astype(int).tolist()
    x = choose([-20, 400.5, 4000]) + choose([1, -0.4821, 2.5]) * np.arange(count)
    x_factor, y_factor, checked = choose([1, 0.001, abs(x[1] - x[0])]), choose([1, 0.25, 1e-9]), "difference" in form
    starts = [*range(0, count - checked, per_line), *[count - 1] * checked]
    data = [f"{x[at] / x_factor:.{choose([0, 3])}f}{_encoded(y[at : at + per_line + checked], form)}" for at in starts]
    records = {"TITLE": "made up", "JCAMP-DX": "4.24 $$ remark", choose(["XFACTOR", "x factor"]): x_factor}
    records |= {"YFACTOR": y_factor, "FIRSTX": x[0], "LASTX": x[-1], "NPOINTS": count, "XYDATA": "(X++(Y..Y))"}
    return [f"##{name}= {value}" for name, value in records.items()], data, x, np.multiply(y, y_factor)


def _outcome(spectra, x, y):
    if spectra is None:
        return "refused"
    assert_allclose(spectra.x, x, atol=1e-9)
    assert_array_equal(spectra.y, y)
    return "read"


def whole_jcamp(seed, folder):
    header, data, x, y = random_jcamp(seed)
    outcome = _outcome(read(random.Random(seed).choice(["\n", "\r\n"]).join([*header, *data, "##END="]), folder), x, y)
    assert outcome == "read", "a whole file was refused"
    return outcome


def damaged_jcamp(seed, folder):
    """Only damage that the format has the means to show: lines lost, repeated or swapped, and a file cut short."""
    header, data, x, y = random_jcamp(seed)
    rng = random.Random(-seed)
    one, other = rng.randrange(len(data)), rng.randrange(len(data))
    match damage := rng.choice(["lose", "repeat", "swap", "cut"]):
        case "lose":
            del data[one]
        case "repeat":
            data.insert(one, data[one])
        case "swap":
            data[one], data[other] = data[other], data[one]
    text = "\n".join([*header, *data, "##END="])
    if damage == "cut":
        text = text[: -rng.choice([8, 9, rng.randint(1, len("\n".join(data)))])]
    return _outcome(read(text, folder), x, y)
