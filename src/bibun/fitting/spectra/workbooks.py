"""Reads the sheets of an Excel workbook as lines of text, in which tables are found as in any other file."""

import io
import warnings
import zipfile
from dataclasses import replace

from bibun.fitting.spectra.tables import Table, check_size
from bibun.fitting.spectra.text import NoTableError, text_tables


def is_workbook(content: bytes) -> bool:
    return content.startswith(b"PK\x03\x04") and b"xl/workbook.xml" in content


def workbook_tables(content: bytes, most_bytes: int, decimal: str | None, spectra_in: str | None) -> list[Table]:
    """Those of every sheet. A sheet with no table of numbers, such as a cover page, is passed over."""
    tables, problems = [], []
    for title, lines in _sheets(content, most_bytes).items():
        try:
            found = text_tables(lines, decimal or ".", spectra_in)
        except NoTableError as error:
            problems.append(f"sheet {title!r}: {error}")
            continue
        except ValueError as error:
            raise ValueError(f"sheet {title!r}: {error}") from None
        tables += [replace(table, place=f"sheet {title!r}, {table.place}") for table in found]
    if not tables:
        raise ValueError(problems[0] if problems else "the workbook has no sheets.")
    return tables


def _sheets(content: bytes, most_bytes: int) -> dict[str, list[str]]:
    import openpyxl

    sheets: dict[str, list[str]] = {}
    cells = 0
    try:
        if sum(each.file_size for each in zipfile.ZipFile(io.BytesIO(content)).infolist()) > most_bytes:
            raise ValueError(f"it unpacks to more than the limit of {most_bytes // 2**20} MiB")
        with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions, which are not read.
            for sheet in openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs write wrong ones.
                sheets[sheet.title] = lines = []
                for row in sheet.iter_rows(values_only=True):
                    check_size(cells := cells + len(row) + 1)
                    lines.append("\t".join("" if cell is None else " ".join(str(cell).split()) for cell in row))
    except Exception as error:  # Damage shows as errors of zip files, of XML, and of openpyxl's own checks.
        raise ValueError(f"the workbook cannot be read ({error}); save it again, or export it as CSV.") from None
    return sheets
