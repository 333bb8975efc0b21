"""Reads spectra from text tables, JCAMP-DX and npy files."""

from bibun.fitting.spectra.columns import Spectra
from bibun.fitting.spectra.files import read_spectra

__all__ = ["Spectra", "read_spectra"]
