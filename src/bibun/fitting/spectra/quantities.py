"""Judges from their names and values what columns hold."""

import re

import numpy as np

from bibun.fitting.spectra.tables import is_ordered

_QUANTITIES = frozenset(
    """abs absorbance absorption amplitude angle background baseline bg bkg calc calculated channel concentration
    conductivity count counts cps current dark delay depth diff difference displacement distance dose energy envelope
    err error esd fit fitted flag flux fluorescence force frequency heat humidity ht imag imaginary index intensity
    irradiance magnitude mass model monitor obs observed phase pixel position potential power pressure raw real
    reference reflectance residual residuals resistance shift sigma signal strain stress temp temperature theta time
    transmission transmittance uncertainty velocity voltage volume wave wavelength wavenumber weight %t %r""".split()  # noqa: SIM905
)
_UNIT = re.compile(r"[(\[]([^()\[\]]*)[)\]]|/ ?([^\s/]+)$")
_UNCERTAINTY = re.compile(
    r"(?<![a-z])(?:[yi]?err(?:or)?s?|sig(?:ma)?[yi]|sigmas?|σ|uncertaint(?:y|ies)|unc|e?sd|sem|std ?(?:dev|err)\w*"
    r"|st\.? ?dev|std(?![ _#]*\d)|standard deviation)(?![a-z])|^(?:d[yi]|[ye]e?_?(?<=e))$|^±|^\+/-"
)
_NOT_OF_Y = re.compile(r"(?<![a-z])(?:x|q|rel|relative|percent)(?![a-z])|%")
_AXIS = re.compile(
    r"wave ?(?:length|number)|raman ?shift|(?:2|two)[ _-]?(?:theta|θ)|energy|frequency|m/z"
    r"|^(?:x|wl|wave|shift|nm|cm-1|ev|time)(?![a-z])",
    re.IGNORECASE,
)
_ROW_COUNT = re.compile(r"|#|no\.?|nr\.?|index|row|pt|unnamed: 0", re.IGNORECASE)


def names_axis(name: str) -> bool:
    return bool(_AXIS.search(name))


def names_row_count(name: str) -> bool:
    return bool(_ROW_COUNT.fullmatch(name))


def names_uncertainty(name: str, x_name: str) -> bool:
    """Whether a column's name says that it is the standard deviation of a y."""
    bare = _UNIT.sub("", name).strip().lower()
    of_x = _words(x_name) and _words(x_name) <= _words(name)
    return bool(_UNCERTAINTY.search(bare)) and not of_x and not _NOT_OF_Y.search(bare)


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _UNIT.sub("", name))
    return set(re.findall(r"%?[^\W\d_]+", spaced.lower()))


def _quantity(name: str) -> tuple[frozenset[str], tuple[str, ...]]:
    # Brackets that begin with a number hold a condition, as in "Sample (10 mM)", rather than a unit.
    units = [bracketed or slashed for bracketed, slashed in _UNIT.findall(name)]
    units = [unit for unit in units if unit and not re.match(r"[-+#]?\d(?!/)", unit)]
    return _QUANTITIES.intersection(_words(name.rpartition(": ")[2])), tuple(units)


def same_quantity(names: list[str], x: np.ndarray, spectra: np.ndarray) -> bool:
    """Whether the rows of `spectra` look like repeats of one measurement."""
    if len({_quantity(name) for name in names}) > 1:
        return False
    if all(names) and len({re.sub(r"\d+", "", name) for name in names}) == 1:
        return True
    if all(len(name) == 1 for name in names) and not {*"".join(names).upper()} <= {*"ABCDEFGH"[: len(names) + 1]}:
        return False  # Single letters are symbols, such as T and p, unless they run through the alphabet.
    # The names do not settle it. A second axis is in order where a spectrum is not, and errors are smaller.
    if spectra.shape[1] >= 8 and len({is_ordered(spectrum) for spectrum in spectra}) > 1:
        return False
    if not any(names) and 0.2 < np.mean(x[1:] > x[:-1]) < 0.8:
        return False  # With no names and no order, the first column may not be an x at all.
    if any(names) or len(spectra) > 4:
        return True
    sizes = np.nan_to_num(np.abs(spectra), nan=0, posinf=0).max(axis=1)
    return bool(sizes.max() / 5 <= sizes.min())
