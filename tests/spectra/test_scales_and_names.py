def test_pairs_in_jcamp_dx_are_scaled_by_both_factors(read):
    spectra = read(
        "##TITLE=oak\n##JCAMP-DX=4.24\n##XFACTOR=0.5\n##YFACTOR=0.25\n##NPOINTS=3\n"
        "##XYPOINTS=(XY..XY)\n20,4; 22,8; 26,12\n##END=\n"
    )
    assert (spectra.x.tolist(), spectra.y.tolist()) == ([10, 11, 13], [1, 2, 3])


def test_digits_joined_by_an_underscore_are_a_name(read):
    spectra = read(",2024_01,2024_02\n" + "".join(f"{n},{n % 3},{n % 4}\n" for n in range(10, 30)))
    assert (spectra.labels, spectra.x.tolist()) == (["2024_01", "2024_02"], list(range(10, 30)))
