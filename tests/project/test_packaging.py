"""A wheel holds all that the package needs, and runs away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An unpacked wheel. It is built from a copy, so that no earlier build can add to it."""
    pytest.importorskip("setuptools", "77", reason="needs setuptools 77 to build a wheel")
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "looprules", source / "looprules", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    code = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", code], cwd=source, check=True, capture_output=True)
    (wheel,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in found}


def test_the_wheel_has_every_file_of_the_package(installed):
    assert files_in(installed / "looprules") == files_in(ROOT / "looprules")
    (info,) = installed.glob("*.dist-info")
    assert (info / "licenses/LICENSE").exists()
    assert "looprules = looprules.cli:main" in (info / "entry_points.txt").read_text()


def test_the_wheel_runs_a_users_file(installed, tmp_path):
    shutil.copy(ROOT / "examples/logsumexp.py", tmp_path / "mine.py")
    code = "import looprules.cli; print(looprules.__file__); raise SystemExit(looprules.cli.main())"
    run = subprocess.run(
        [sys.executable, "-c", code, "run", "mine.py", "--size", "rows=3,length=2000"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(installed)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith(str(installed)) and "Out: ok" in run.stdout


def test_pytorch_finds_the_wheels_back_end(installed, tmp_path):
    pytest.importorskip("torch")
    code = """
import sys, torch
x = torch.randn(4, 8)
softmax = torch.compile(lambda x: x.softmax(1), backend="looprules", options={"strict": True})
torch.testing.assert_close(softmax(x), x.softmax(1))
print(sys.modules["looprules"].__file__)
"""
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.stdout.startswith(str(installed)), run.stderr
