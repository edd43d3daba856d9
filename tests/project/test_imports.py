"""Imports follow the layers, are lazy, and name the package to install."""

import re
import sys
from importlib import import_module

import pytest
from importlinter.cli import lint_imports

from ioukit.cli.commands import demo
from ioukit.cli.main import main
from ioukit.utils.optional_imports import add_install_hint
from testing.processes import ROOT, run_python


def test_import_contracts_hold(monkeypatch):
    monkeypatch.setattr("logging.config.dictConfig", lambda _: None)  # it would disable the loggers of later tests
    assert lint_imports(str(ROOT / "pyproject.toml"), no_cache=True) == 0


def test_optional_packages_are_imported_lazily():
    process = run_python("""
        import contextlib, sys
        before = set(sys.modules)
        import ioukit, ioukit.integrations
        print(*set(sys.modules) - before)
        from ioukit.cli.main import main
        with contextlib.redirect_stdout(sys.stderr), contextlib.suppress(SystemExit):
            main(["--help"])  # it imports every command
        print(*set(sys.modules) - before)
    """)
    library, commands = (
        {name.partition(".")[0] for name in line.split() if name != "__mp_main__"} - sys.stdlib_module_names
        for line in process.stdout.splitlines()
    )
    assert library <= {"ioukit", "numpy"}
    assert not commands & {"numba", "triton", "scipy", "matplotlib", "torchvision", "filelock"}


@pytest.fixture
def uninstall(monkeypatch):
    """A function that makes a package unimportable, and unloads the modules that depend on it."""

    def hide_package(package, *dependent_modules):
        for name in [
            name for name in sys.modules if name.partition(".")[0] == package or name.startswith(dependent_modules)
        ]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setattr(sys, "path", [])
        monkeypatch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if isinstance(finder, type)])

    return hide_package


def test_missing_framework_error_names_the_install_command(uninstall):
    uninstall("mmdet", "ioukit.integrations.mmdet")
    with pytest.raises(ModuleNotFoundError, match=r"mmdet is not installed\. Run pip install"):
        import_module("ioukit.integrations.mmdet")


@pytest.mark.parametrize(
    ("package", "extra"), [("matplotlib", "plot"), ("torchvision", "train"), ("filelock", "train")]
)
def test_command_error_names_the_missing_extra(package, extra, uninstall, monkeypatch):
    monkeypatch.setattr(demo, "run", lambda **_: import_module(f"{package}.part"))
    uninstall(package)
    with pytest.raises(SystemExit, match=rf'pip install "\.\[{extra}\]"'):
        main(["demo"])


def test_other_missing_modules_keep_their_error():
    with pytest.raises(ModuleNotFoundError, match="No module named 'nowhere'"), add_install_hint():
        import_module("nowhere")


@pytest.mark.parametrize(
    ("pattern", "owner"),
    [
        (r"torch\._[a-zA-Z]|torch\.\w+\._[a-z]|forward_ad\._|\._sequence_nr", "torch_compat.py"),
        (r"numba\.(core|cpython)|_nrt", "numba_compat.py"),
    ],
)
def test_one_module_names_each_library_private_api(pattern, owner):
    sources = (ROOT / "src/ioukit").rglob("*.py")
    assert [path.name for path in sources if re.search(pattern, path.read_text("utf-8"))] == [owner]
