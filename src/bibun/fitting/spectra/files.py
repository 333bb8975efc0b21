"""Opens a file, and hands it to the reader of its format."""

import errno
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from bibun.fitting.spectra.columns import Column, Spectra, choose_columns
from bibun.fitting.spectra.emsa import emsa_table, is_emsa
from bibun.fitting.spectra.jcamp_dx import is_jcamp, jcamp_tables
from bibun.fitting.spectra.tables import MAX_CELLS, Table, check_size, choose_table, orient
from bibun.fitting.spectra.text import text_tables
from bibun.fitting.spectra.workbooks import is_workbook, workbook_tables

MAX_BYTES = 512 * 2**20
MAX_LINES = 5_000_000
MAX_LINE_LENGTH = 20_000_000
_EXPORT = "export it as text (such as CSV), xlsx, JCAMP-DX or npy."
_FORMATS = {
    ".0": "Bruker OPUS",
    ".brml": "Bruker BRML",
    ".cdf": "ANDI netCDF",
    ".chn": "Ortec CHN",
    ".cnf": "Canberra CNF",
    ".dm3": "Gatan DigitalMicrograph",
    ".dm4": "Gatan DigitalMicrograph",
    ".fits": "FITS",
    ".h5": "HDF5",
    ".hdf5": "HDF5",
    ".hspy": "HyperSpy HDF5",
    ".ibw": "an Igor wave",
    ".jws": "JASCO Spectra Manager",
    ".l6s": "Horiba LabSpec",
    ".mat": "MATLAB",
    ".mzml": "mzML",
    ".mzxml": "mzXML",
    ".ngs": "Horiba LabSpec",
    ".npz": "a NumPy archive",
    ".nxs": "NeXus HDF5",
    ".ods": "an OpenDocument spreadsheet",
    ".opj": "an Origin project",
    ".opju": "an Origin project",
    ".rasx": "Rigaku RASX",
    ".raw": "a diffractometer's or a mass spectrometer's raw file",
    ".sif": "Andor SIF",
    ".sp": "PerkinElmer",
    ".spa": "Thermo OMNIC",
    ".spc": "Galactic SPC, or another maker's",
    ".spe": "Princeton Instruments SPE",
    ".spg": "Thermo OMNIC",
    ".tdms": "LabVIEW TDMS",
    ".wdf": "Renishaw WiRE",
    ".wip": "a WITec project",
    ".wxd": "Renishaw WiRE",
    ".xls": "an Excel 97-2003 workbook",
    ".xrdml": "PANalytical XRDML",
}


def read_spectra(
    path: str | os.PathLike[str],
    *,
    x: Column | None = None,
    y: Column | Sequence[Column] | None = None,
    sigma: Column | Sequence[Column] | None = None,
    decimal: Literal[".", ","] | None = None,
    spectra_in: Literal["columns", "rows"] | None = None,
    table: int | None = None,
) -> Spectra:
    """Read the spectra in a text table, an xlsx workbook, or a JCAMP-DX, EMSA or npy file.

    By default the first column of numbers is x and each other one is a spectrum. `x`, `y` and `sigma` choose
    columns by name or by position, counted from 0. Points stay in file order, rows with no x are dropped, and
    an empty cell is NaN.

    `decimal`, `spectra_in` and `table` settle what a file leaves ambiguous; the error says when one is needed.
    Raises `ValueError` for a file that cannot be understood, and `OSError` for one that cannot be opened.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal is {decimal!r}; give "." or ",".')
    if spectra_in not in (None, "columns", "rows"):
        raise ValueError(f'spectra_in is {spectra_in!r}; give "columns" or "rows".')
    path = Path(path).expanduser()
    try:
        chosen = [each for role in (x, y, sigma) for each in (role if isinstance(role, list | tuple) else [role])]
        found = choose_table(
            _tables(path, decimal, spectra_in), table, [each for each in chosen if isinstance(each, str)]
        )
        return choose_columns(found, x, y, sigma, third_is_sigma=path.suffix.lower() == ".xye")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except MemoryError:
        raise ValueError(f"{path}: the table does not fit in the memory that is free; split the file.") from None


def _tables(path: Path, decimal: str | None, spectra_in: str | None) -> list[Table]:
    content = _content(path)
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        del content
        return [orient(_npy_table(path), spectra_in)]
    if is_workbook(content):
        return workbook_tables(content, MAX_BYTES, decimal, spectra_in)
    lines = _lines(content, _FORMATS.get(path.suffix.lower()))
    del content
    if is_emsa(lines):
        return [emsa_table(lines)]
    return jcamp_tables(lines) if is_jcamp(lines) else text_tables(lines, decimal, spectra_in)


def _content(path: Path) -> bytes:
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "This is a folder; name each of its files in turn", str(path))
    content = b""
    if (size := path.stat().st_size) <= MAX_BYTES:
        with path.open("rb") as file:
            content = file.read(-1 if size else MAX_BYTES + 1)  # A pipe has no size to look at first.
    if max(size, len(content)) > MAX_BYTES:
        raise ValueError(f"the file is larger than the limit of {MAX_BYTES // 2**20} MiB; split it.")
    return content


def _lines(content: bytes, format_name: str | None) -> list[str]:
    import charset_normalizer

    named = f" ({format_name}, by its name)" if format_name else ""
    decoded = charset_normalizer.from_bytes(content).best()
    text = str(decoded).strip("\0\x1a\ufeff")  # Old programs pad their files, or end them with Ctrl-Z.
    # A few zero bytes are the padding of a header's fields.
    if decoded is None or text.count("\0") > len(text) // 50:
        raise ValueError(f"the file is binary{named}; {_EXPORT}")
    if re.match(r"\s*<(?:\?xml|\w+[^<>\n]*\bxmlns)", text):
        raise ValueError(f"the file is XML{named}; {_EXPORT}")
    if not text or text.isspace():
        raise ValueError("the file is empty.")
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise ValueError(f"the file has more than the limit of {MAX_LINES:,} lines; split it.")
    if re.match(r'\s*(?:\{\s*"|\[\s*[\[{])', text) and text[-9:].rstrip().endswith(("}", "]")):
        raise ValueError("the file is JSON; load it with the json module, or export it as a table (such as CSV).")
    lines = re.split(r"\r?\r\n|\r|\n", text)
    if (longest := max(map(len, lines))) > MAX_LINE_LENGTH:
        raise ValueError(f"a line has {longest:,} characters, more than the limit of {MAX_LINE_LENGTH:,}; split it.")
    # Counted here as well as in the table, since finding the table takes minutes at this size.
    if len(text) > MAX_CELLS:
        check_size(max(sum(len(line.split()) for line in lines), *(text.count(mark) for mark in ",;|\t")))
    return lines


def _npy_table(path: Path) -> Table:
    try:
        # Mapped, so that a header that promises more than the file holds allocates nothing.
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # The header is parsed as Python, so damage shows as many kinds of error.
        raise ValueError(f"the npy file is damaged or holds Python objects ({error}); save numbers only.") from None
    check_size(array.size)
    names = list(array.dtype.names or ())
    kinds = {array.dtype[name].kind for name in names} or {array.dtype.kind}
    if not kinds <= set("fiu"):
        raise ValueError(f"the array holds {array.dtype}, not real numbers.")
    if names and array.ndim == 1:
        array = np.stack([array[name] for name in names], axis=1)
    if array.ndim != 2 or array.dtype.names or min(array.shape) < 2:
        raise ValueError(f"the array has shape {array.shape}; save x and y side by side, with np.column_stack([x, y]).")
    return Table(np.array(array, dtype=np.float64), names or [""] * array.shape[1], "the array")
