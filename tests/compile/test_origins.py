import pytest

from bibun.capture.origins import Origin, as_users_code, origin_of, origin_of_function


@pytest.mark.parametrize(
    ("name", "file", "origin"),
    [
        ("placed.inner", "placed/inner.py", Origin.FOREIGN),
        ("single", "single.py", Origin.FOREIGN),
        ("mine", "mine.py", Origin.USER),
        ("own.placed", "own/placed.py", Origin.USER),
    ],
)
def test_a_package_that_pip_has_put_beside_users_code_is_foreign(tmp_path, name, file, origin):
    (tmp_path / "placed-1.0.dist-info").mkdir()
    (tmp_path / "placed-1.0.dist-info" / "RECORD").write_text("placed/inner.py,,\nsingle.py,,\n")
    assert origin_of({"__name__": name, "__file__": str(tmp_path / file)}) is origin


def test_a_library_function_may_be_followed_as_users_code():
    namespace = {"__name__": "bibun.scipy.example"}
    plain, marked = eval("lambda: 0", namespace), as_users_code(eval("lambda: 0", namespace))
    assert (origin_of_function(plain), origin_of_function(marked)) == (Origin.LIBRARY, Origin.USER)
