"""The check of import cycles that `make lint` runs."""

import pytest

from tools.import_cycles import faults


def faults_of(tmp_path, **files):
    root = tmp_path / "top"
    root.mkdir()
    for name, text in ({"__init__": "", "high": "from top import low"} | files).items():
        (root / f"{name}.py").write_text(text)
    return list(faults(root))


@pytest.mark.parametrize(
    "low",
    [
        "import top.high",
        "from . import high",
        "def f():\n    from top.high import name",
        "if TYPE_CHECKING:\n    from .high import Name",
    ],
)
def test_any_import_statement_closes_a_cycle(low, tmp_path):
    (fault,) = faults_of(tmp_path, low=low)
    assert "top.high -> top.low" in fault or "top.low -> top.high" in fault


def test_a_cycle_through_a_package_counts(tmp_path):
    assert len(faults_of(tmp_path, __init__="from top import high", low="from top import name")) == 1


@pytest.mark.parametrize("call", ["importlib.import_module('top.high')", "import_module(f'top.{name}')"])
def test_only_a_package_may_import_by_string(call, tmp_path):
    (fault,) = faults_of(tmp_path, __init__=call, low=f"import_module('scipy.special')\n{call}")
    assert "low.py:2" in fault
