"""Input past each limit, or made to be slow, in a process with 4 GB of address space and a minute to answer."""

import gzip
import json
import struct
import subprocess
import sys
import zipfile

_CHILD = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
import bibun as bb
from bibun.fitting.formulas import parse
from pathlib import Path
path = Path("input")
try:
    print("read", bool({call}))
except ValueError as error:
    print(error)
"""
_SPECTRA, _TABLE = "bb.read_spectra(path)", b"1,2\n2,3\n3,5\n"
_JCAMP = b"##FIRSTX=1\n##LASTX=2\n##NPOINTS=%d\n##XYDATA=(X++(Y..Y))\n1AJs99999999999\n##END=\n"


def _text(piece, copies=1, before=b"", after=b""):
    return lambda path: path.write_bytes(before + piece * copies + after)


def _sparse(size, head=b""):
    def write(path):
        with path.open("wb") as file:
            file.write(head)
            file.truncate(len(head) + size)

    return write


def _safetensors(size, kind="U8", width=1):
    header = json.dumps({"a": {"dtype": kind, "shape": [size // width], "data_offsets": [0, size]}}).encode()
    return _sparse(size, struct.pack("<Q", len(header)) + header)


def _npz(promised):
    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.npy", b"")
            archive.infolist()[0].file_size = promised

    return write


_IDX = gzip.compress(struct.pack(">4I", 0x803, 4_000_000, 28, 28))
# What is written, the call, and words that the answer must hold.
CASES = [
    (_sparse(5 << 30), _SPECTRA, "limit of 512 MiB"),
    (_text(b"1,2\n", 5_000_001), _SPECTRA, "limit of 5,000,000 lines"),
    (_text(b"1,", 100_000_000), _SPECTRA, "limit of 20,000,000"),
    (_text(b"1," * 999 + b"1\n", 110_000), _SPECTRA, "limit of 100,000,000"),
    (_text(b"1 " * 999 + b"1\n", 110_000), _SPECTRA, "limit of 100,000,000"),
    (_text(_JCAMP % 10**12), _SPECTRA, "limit of 10,000,000"),
    (_text(_JCAMP % 10), _SPECTRA, "not valid"),
    (_text(b"1", 500_000, after=b" a\n" + _TABLE), _SPECTRA, "read"),
    (_text(b"1", 500_000, before=_TABLE, after=b"x,\n"), _SPECTRA, "read"),
    (_text(b"1", 500_000, before=_TABLE + b"4,", after=b"x\n5,1\n"), _SPECTRA, "among numbers"),
    (_text(b" ", 500_000, before=b"a", after=b"b\n" + _TABLE), _SPECTRA, "read"),
    (_text(b"(", 500_000, after=b",b\n" + _TABLE), _SPECTRA, "read"),
    (_text(b"/", 500_000, before=b"x,a,b", after=b" c\n1,2,3\n2,3,1\n3,5,1\n"), _SPECTRA, "read"),
    (_text(b"a,b\n" + _TABLE, 20_000), _SPECTRA, "read"),
    (_text(b"a+", 10_000_000), "parse(path.read_text())", "limit of 10000"),
    (_text(b"(", 9000), "parse(path.read_text())", "nested more than 100"),
    (_text(b"exp(", 100, after=b"a*x" + b")" * 100), "parse(path.read_text())", "read"),
    (_text(b"[", 1_000_000), "bb.fitting.FitResult.from_json(path.read_text())", "not whole JSON"),
    (_safetensors(5 << 29), "bb.load(path)", "do not fit in memory"),
    (_safetensors(6 << 30), "bb.load(path)", "do not fit in memory"),
    (_safetensors(3 << 29, "BF16", 2), "bb.load(path)", "do not fit in memory"),
    (_npz(5 << 30), "bb.load(path)", "larger than the memory"),
    (_npz(17 << 30), "bb.load(path)", "limit is 16 GiB"),
    (_text(_IDX), "bb.data.images.read_idx(path, 3)", "limit is 1 GiB"),
]


def limits(seed, folder):
    write, call, expected = CASES[seed]
    write(folder / "input")
    command = [sys.executable, "-c", _CHILD.format(call=call)]
    answer = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert answer.returncode == 0, answer.stderr[-250:]
    assert answer.stdout == "read True\n" if expected == "read" else expected in answer.stdout, answer.stdout
    return "read" if expected == "read" else "refused"
