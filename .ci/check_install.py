"""Runs `ioukit demo` from the wheel, the source distribution and a git URL, each in a new virtual environment.

The environments are outside the checkout, and have no compiler on their PATH. The git URL installs the last commit.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).resolve().parents[1]
IMPORT_TIME_SCRIPT = """
import sys, time, torch
start = time.process_time()
import ioukit
print(f"Python {sys.version.split()[0]}, torch {torch.__version__}: import adds {time.process_time() - start:.3f} s")
"""


def check_installation(python: str, oldest: bool, quick: bool, work_directory: Path) -> None:
    """Build, install and run ioukit in `work_directory`. The other parameters are the command's options."""
    run_uv("build", ROOT, "--out-dir", work_directory)  # builds the wheel from the source distribution
    (wheel,), (sdist,) = work_directory.glob("*.whl"), work_directory.glob("*.tar.gz")
    check_contents(wheel, sdist)
    install_options: list[str | Path] = ["--no-deps"] if quick else []
    if oldest:
        constraints = work_directory / "oldest.txt"
        resolve_options = "--extra", "plot", "--resolution", "lowest-direct", "--only-binary", ":all:"
        resolve_options += "--python", python
        run_uv("pip", "compile", ROOT / "pyproject.toml", *resolve_options, "--output-file", constraints)
        install_options += "--constraints", constraints
    requirements = {"wheel": f"ioukit @ {wheel.as_uri()}"}  # without extras, to check that the core needs none
    if not quick:
        requirements |= {"sdist": f"ioukit[plot] @ {sdist.as_uri()}", "git": f"ioukit[plot] @ git+{ROOT.as_uri()}"}
    for name, requirement in requirements.items():
        print(f"\n== {requirement}", flush=True)
        venv = work_directory / name
        run_uv("venv", venv, "--python", python)
        if quick:
            (site_packages,) = venv.glob("lib/*/site-packages")
            (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        for tool in "git", "basename", "sed", "uname":  # git's shell scripts call the other three
            (venv / "bin" / tool).symlink_to(str(shutil.which(tool)))
        run_uv("pip", "install", requirement, *install_options, "--python", venv, PATH=str(venv / "bin"))
        check_demo(venv, expect_plot="[plot]" in requirement)


def check_contents(wheel: Path, sdist: Path) -> None:
    """Exit unless `sdist` contains the files that git tracks, and `wheel` the package and its license."""
    tracked_files = set(subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines())
    with tarfile.open(sdist) as archive:
        sdist_files = {name.partition("/")[2] for name in archive.getnames()}
    check_file_names(sdist, sdist_files, tracked_files | {"PKG-INFO"})
    package_files = {name.removeprefix("src/") for name in tracked_files if name.startswith("src/")}
    metadata_files = {"METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE"}
    with zipfile.ZipFile(wheel) as archive:
        wheel_files = {name.rpartition(".dist-info/")[2] for name in archive.namelist()}
    check_file_names(wheel, wheel_files, package_files | metadata_files)


def check_file_names(archive: Path, actual: set[str], expected: set[str]) -> None:
    """Exit unless the `actual` file names in `archive` are the `expected` ones."""
    if actual != expected:
        sys.exit(f"{archive.name}: missing {sorted(expected - actual)}; untracked {sorted(actual - expected)}")
    print(f"{archive.name}: {len(actual)} files, {archive.stat().st_size // 1000:,} kB", flush=True)


def check_demo(venv: Path, expect_plot: bool) -> None:
    """Exit unless the demo in `venv` converges on compiled kernels and, if `expect_plot`, saves its plot."""
    demo_output = run_in_venv(venv, "ioukit", "demo")
    final_ious = [float(row.split()[-5]) for row in demo_output.splitlines() if row.endswith("numba")]
    if not final_ious or min(final_ious) < 0.99:
        sys.exit(f"the demo must reach IoU 0.99 on the numba backend; got {final_ious}")
    if expect_plot and not (venv / "ioukit-demo.png").exists():
        sys.exit("the demo did not write ioukit-demo.png")
    run_in_venv(venv, "python", "-c", IMPORT_TIME_SCRIPT)


def run_in_venv(venv: Path, *command: str) -> str:
    """Run `command` with only `venv` on its PATH, and print and return its output."""
    environment = {"PATH": str(venv / "bin"), "HOME": str(venv), "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command, cwd=venv, env=environment, text=True)
    print(output, end="", flush=True)
    return output


def run_uv(*arguments: str | Path, **environment: str) -> None:
    subprocess.run([find_uv_bin(), "--quiet", *arguments], env=os.environ | environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--quick", action="store_true", help="check only the wheel, with this environment's packages")
    group.add_argument("--python", default=sys.executable, help="a Python version or path (default: this interpreter)")
    parser.add_argument("--oldest", action="store_true", help="use the oldest dependencies that pyproject.toml allows")
    with tempfile.TemporaryDirectory() as directory:
        check_installation(**vars(parser.parse_args()), work_directory=Path(directory))


if __name__ == "__main__":
    main()
