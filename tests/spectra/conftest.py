import pytest

from bibun.fitting.spectra import read_spectra


@pytest.fixture
def read(tmp_path):
    """Read text or bytes as a file."""

    def read(content, name="sample.txt", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_spectra(path, **options)

    return read
