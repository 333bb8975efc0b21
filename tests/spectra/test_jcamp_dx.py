import numpy as np
import pytest
from numpy.testing import assert_array_equal

Y = [5, 5, 5, 7, 9, 11, -12, 0]


def block(data, count=8, title="oak", form="(X++(Y..Y))"):
    return (
        f"##TITLE={title}\n##JCAMP-DX=4.24 $$ a remark\n##XUNITS=1/CM\n##YUNITS=ABSORBANCE\n##YFACTOR=0.5\n"
        f"##FIRSTX=10\n##LASTX={9 + count}\n##NPOINTS={count}\n##XYDATA= {form}\n{data}\n##END=\n"
    )


@pytest.mark.parametrize(
    "data",
    [
        "10 5 5 5 7 $$ a remark\n14 9 1.1E+01 -12 0",
        "10+5+5+5+7\n14+9+11-12+0",
        "10EEEG\n14IA1a2@",
        "10EUG\n14IA1a2@",
        "10E%%K\n13GKKk3J2\n17@",
        "10E%TKU\n15A1k3J2\n17@",
        "10EUKUa2@",
    ],
)
def test_every_encoding_gives_the_same_points(read, data, capsys):
    spectra = read(block(data))
    assert_array_equal(spectra.x, np.arange(10, 18))
    assert_array_equal(spectra.y, np.divide(Y, 2))
    assert (spectra.x_label, spectra.labels) == ("1/CM", ["ABSORBANCE"])
    assert not capsys.readouterr().out


def test_long_repeat(read):
    assert_array_equal(read(block("10@KS2", 13)).y, np.arange(13))


def test_missing_value(read):
    assert_array_equal(read(block("10 2 ? 4", 3)).y, [1, np.nan, 2])


def test_pairs(read):
    spectra = read(block("1,2; 3,4\n7, 6", 3, form="(XY..XY)"))
    assert_array_equal([spectra.x, spectra.y], [[1, 3, 7], [1, 2, 3]])


def test_linked_blocks(read):
    link = "##TITLE=both\n##DATA TYPE=LINK\n##BLOCKS=2\n"
    spectra = read(link + block("10 2 4", 2) + block("10 6 8", 2, "elm") + "##END=\n")
    assert_array_equal(spectra.y, [[1, 2], [3, 4]])
    assert spectra.labels == ["oak (ABSORBANCE)", "elm (ABSORBANCE)"]
    with pytest.raises(ValueError, match=r"2 tables.*'oak'.*'elm'"):
        read(link + block("10 2 4", 2) + block("10 6 8 9", 3, "elm"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (block("10 1 2 3"), "NPOINTS is 8 but the data hold 3"),
        (block("10E%%K\n13HKKk3J2"), "line 11 should begin with the check value 7"),
        (block("10 1 2 ~"), "line 10 .* is not valid"),
        (block("10AJs99999999999"), "line 10 .* is not valid"),
        (block("10AJs99999999999", 10**12), "limit"),
        (block("10 1 2", 2).replace("##FIRSTX=10\n", ""), "FIRSTX"),
        ("##TITLE=a\n##NTUPLES=NMR\n##DATA TABLE=(X++(R..R)), XYDATA\n1 2 3\n", "NTUPLES"),
    ],
    ids=range(7),
)
def test_damage_is_reported(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)
