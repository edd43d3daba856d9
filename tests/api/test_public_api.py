"""The package's version, its exported result types, and the examples in its docstrings."""

import doctest
import tomllib

import pytest
import torch

import ioukit
from testing.processes import ROOT

NAMES_WITH_EXAMPLES = [name for name in ioukit.__all__ if ">>>" in (getattr(ioukit, name).__doc__ or "")]


def test_version_matches_pyproject():
    assert ioukit.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]


def test_best_match_returns_the_exported_type(eager):
    assert [type(result) for result in ioukit.best_match([[0, 0, 1, 1]], [[0, 0, 1, 2]])] == [ioukit.BestMatch] * 2


@pytest.mark.parametrize("name", NAMES_WITH_EXAMPLES)
def test_docstring_examples_print_their_stated_results(name, eager):
    namespace = {"ioukit": ioukit, "torch": torch}
    examples = doctest.DocTestParser().get_doctest(getattr(ioukit, name).__doc__, namespace, name, None, 0)
    results = doctest.DocTestRunner(verbose=False).run(examples)
    assert results.attempted
    assert not results.failed
