"""Reads the EMSA/MAS format of electron microscopy, whose values run on from line to line."""

import re

import numpy as np

from bibun.fitting.spectra.tables import Table

_KEYWORD = re.compile(r"#(\w+)[^:]*:(.*)")


def is_emsa(lines: list[str]) -> bool:
    return any(re.match(r"#SPECTRUM\s*:", line, re.IGNORECASE) for line in lines[:200]) and any(
        re.match(r"#(?:DATATYPE|XPERCHAN)\b", line, re.IGNORECASE) for line in lines[:200]
    )


def emsa_table(lines: list[str]) -> Table:
    keys = {
        found[1].upper(): (at, found[2].strip()) for at, line in enumerate(lines) if (found := _KEYWORD.match(line))
    }
    header = {key: value for key, (_, value) in keys.items()}
    first, end = keys["SPECTRUM"][0] + 1, keys.get("ENDOFDATA", (len(lines),))[0]
    try:
        values = np.array(" ".join(lines[first:end]).replace(",", " ").split(), dtype=float)
        if header.get("DATATYPE", "Y").upper() == "XY":
            table = values.reshape(-1, 2)
        else:
            x = float(header["OFFSET"]) + float(header["XPERCHAN"]) * np.arange(len(values))
            table = np.column_stack([x, values])
        count = float(header.get("NPOINTS", len(table)))
    except KeyError as missing:
        raise ValueError(f"the EMSA file lists y alone, but has no #{missing.args[0]} to give its x.") from None
    except ValueError as error:
        raise ValueError(f"the EMSA file's numbers cannot be read ({error}); export it again.") from None
    if count != len(table):
        raise ValueError(f"the EMSA file promises {count:g} points but has {len(table)}; export it again.")
    parts = [(header.get(f"{axis}LABEL", ""), header.get(f"{axis}UNITS", "")) for axis in "XY"]
    names = [f"{label} ({unit})" if label and unit else label or unit for label, unit in parts]
    return Table(table, names, f"lines {first + 1}-{end}")
