import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

VALUES = np.column_stack([np.arange(40) + 0.5, np.random.default_rng(0).uniform(1, 2, (40, 4))])


def table(heading, values=VALUES):
    width = heading.count(",") + 1 if heading else values.shape[1]
    return heading + "\n" + "\n".join(",".join(map(str, row[:width])) for row in values)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("y", [2, -2, "2", "Dark (V)", "dark", np.int64(2), [2]])
def test_choice_by_name_or_position(read, y):
    spectra = read(table("t,Raw (V),Dark (V),noise"), y=y, sigma="noise")
    assert_array_equal([spectra.x, spectra.y, spectra.sigma], VALUES[:, [0, 2, 3]].T)
    assert spectra.describe() == "x: t; y: Dark (V); sigma: noise (40 points, lines 2-41)"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": "c"}, "y='c' is not a column of numbers; the columns are 0 't', 1 'a', 2 'a', 3 'b'"),
        ({"x": 9}, "x=9 is not a column"),
        ({"y": "a"}, "names several columns"),
        ({"x": 1, "y": 1}, "different columns"),
        ({"y": [1, 2], "sigma": 3}, "one for each y"),
        ({"y": []}, "y is empty"),
        ({"table": 1}, "the choices are 0"),
        ({"decimal": ";"}, "decimal is"),
    ],
)
def test_bad_choice(read, options, message):
    with pytest.raises(ValueError, match=message):
        read(table("t,a,a,b"), **options)


@pytest.mark.parametrize("name", ["sigma", "Error", "y_err", "dy", "Std Dev", "ESD", "uncertainty (V)", "e", "I_sigma"])
def test_sigma_by_name(read, name):
    spectra = read(table(f"x,y,{name}"))
    assert_array_equal([spectra.y, spectra.sigma], VALUES[:, 1:3].T)


@pytest.mark.parametrize("heading", ["", "x,y,z", "x,y,x_err", "nm,blank,Std 1", "x,y,Ferrite", "x,y,error %"])
def test_no_sigma_unless_named(read, heading):
    spectra = read(table(heading, VALUES[:, :3]))
    assert spectra.sigma is None
    assert len(spectra.y) == 2


@pytest.mark.parametrize(
    ("heading", "ys", "sigmas"), [("x,a,err,b,err", [1, 3], [2, 4]), ("x,a,b,a_sd,b_sd", [1, 2], [3, 4])]
)
def test_each_spectrum_gets_its_own_sigma(read, heading, ys, sigmas):
    spectra = read(table(heading))
    assert_array_equal(spectra.y, VALUES[:, ys].T)
    assert_array_equal(spectra.sigma, VALUES[:, sigmas].T)
    assert_array_equal(read(table(heading), y="b").sigma, VALUES[:, sigmas[1]])


@pytest.mark.parametrize(
    ("heading", "same"),
    [
        ("nm,scan 1,scan 2", True),
        ("nm,control,treated", True),
        ("nm,A,B,C", True),
        ("nm,Abs (10 mM),Abs (20 mM)", True),
        ("nm,Abs,%T", False),
        ("nm,dark,reference,sample", False),
        ("t,U (V),I (mA)", False),
        ("t,T,p", False),
    ],
)
def test_same_quantity(read, heading, same):
    assert read(table(heading)).same_quantity == same


def test_unnamed_columns_are_judged_by_their_values(read):
    assert read(table("")).same_quantity
    assert not read(table("", VALUES[:, 1:])).same_quantity
    assert not read(table("", VALUES[:, :3] * [1, 1, 0.01])).same_quantity
    assert not read(table("", np.column_stack([VALUES[:, 0], VALUES[:, 0] / 20, VALUES[:, 1]]))).same_quantity


def test_spectra_with_an_x_each(read):
    values = VALUES[:, [0, 1, 0, 2]]
    spectra = read("oak,,elm,\n" + table("nm,Abs,nm,Abs", values))
    assert spectra.labels == ["oak: Abs", "elm: Abs"]
    assert_array_equal(spectra.y, VALUES[:, 1:3].T)
    values[:, 2] += 0.01
    text = "oak,,elm,\n" + table("nm,Abs,nm,Abs", values)
    with pytest.raises(ValueError, match=r"different x columns.*y="):
        read(text)
    assert_array_equal(read(text, y="elm: Abs").x, values[:, 2])


def test_text_in_an_unused_column_does_no_harm(read):
    text = table("x,a,b") + "\n40.5,oops,3"
    assert read(text, y="b").y[-1] == 3
    with pytest.raises(ValueError, match="line 42 has 'oops'"):
        read(text)


@pytest.mark.parametrize(
    "array", [VALUES, VALUES.T, VALUES.astype(">f8"), np.rec.fromarrays(VALUES.T, names="t,a,b,c,d")]
)
def test_npy(read, array):
    spectra = read(npy(array), "sample.npy")
    assert_array_equal(spectra.x, VALUES[:, 0])
    assert_array_equal(spectra.y, VALUES[:, 1:].T)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(np.arange(5.0)), "shape"),
        (npy(np.ones((3, 3, 3))), "shape"),
        (npy(VALUES * 1j), "not real numbers"),
        (npy(np.array([{}, {}])), "Python objects"),
        (npy(VALUES)[:-9], "damaged"),
    ],
    ids=range(5),
)
def test_bad_npy(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, "sample.npy")
