import bibun as bb


def test_a_row_of_units_may_be_shorter_than_the_names(tmp_path):
    rows = "".join(f"{400 + at},5;{at % 3},25;0,{at % 4}\n" for at in range(20))
    (tmp_path / "scan.txt").write_text(f"Wave ;Sample ;Absorbance\n[nm] ;[counts]\n\n{rows}")
    spectra = bb.read_spectra(tmp_path / "scan.txt", y="Absorbance")
    assert spectra.y.tolist() == [at % 4 / 10 for at in range(20)]
