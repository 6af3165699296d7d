import compileall
import os
import subprocess
import sys
import tomllib
import zipfile

import pytest
from helpers import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from labkit.cli.lab import copy_notebooks

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_notebooks_are_never_copied_over_the_users_edits(tmp_path):
    first = copy_notebooks(tmp_path / "notebooks")[0]
    assert first.read_bytes() == NOTEBOOKS[0].read_bytes()
    first.write_text("mine")
    assert copy_notebooks(tmp_path / "notebooks")[0].read_text() == "mine"


def test_a_built_wheel_has_the_notebooks_and_the_data(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))).extractall(tmp_path / "site")
    assert compileall.compile_dir(tmp_path / "site/labkit/cli", quiet=1)  # as pip does
    script = """
import pathlib, labkit, labkit.cli.lab
assert pathlib.Path(labkit.__file__).parent.parent.name == "site"
labkit.cli.lab.copy_notebooks(pathlib.Path("notebooks"))
run = labkit.train(steps=2, cluster=labkit.VirtualCluster())
assert run.diagnose()._repr_html_()  # from a template
print(run.status)
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment).strip()
        == b"finished"
    )
    assert sorted(os.listdir(tmp_path / "notebooks")) == [
        *(path.name for path in NOTEBOOKS),
        "figures",
        "samples",
    ]
    assert os.listdir(tmp_path / "notebooks/samples/ddp") == ["train.py"]


def test_every_dependency_is_pinned_and_in_the_conda_environment():
    pins = {
        Requirement(line).name
        for line in (ROOT / "env" / "constraints.txt").read_text().splitlines()
        if line[0] != "#"
    }
    needed = {canonicalize_name(Requirement(each).name) for each in PROJECT["dependencies"]}
    tools = {
        Requirement(each).name
        for extra in ("test", "lint")
        for each in PROJECT["optional-dependencies"][extra]
    }
    assert (needed | tools) - pins == {PROJECT["name"]}  # whose other extras the tests take
    conda = (ROOT / "environment.yml").read_text().replace("_", "-")  # conda-forge spells ml_dtypes so
    assert [name for name in needed if f"  - {name}" not in conda] == []


@pytest.mark.parametrize("major", [12, 13])
def test_the_cuda_extras_leave_pytorchs_libraries_alone_and_suit_each_system(major):
    def brought(extra, system):
        listed = map(Requirement, PROJECT["optional-dependencies"][extra])
        wanted = [each for each in listed if each.marker and each.marker.evaluate({"sys_platform": system})]
        return [each.name + "".join(f"[{name}]" for name in each.extras) for each in wanted]

    cupy, alone, whole = f"cupy-cuda{major}x", f"cuda{major}", f"cuda{major}-libraries"
    assert brought(alone, "linux") == brought(alone, "win32") == [cupy, "nvidia-ml-py"]
    assert brought(whole, "linux") == [f"{cupy}[ctk]", f"nvidia-nccl-cu{major}"]
    assert brought(whole, "win32") == [f"{cupy}[ctk]"]  # NCCL is for Linux alone
    assert brought(alone, "darwin") == brought(whole, "darwin") == []
