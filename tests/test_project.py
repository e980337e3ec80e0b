"""What keeps the project's parts in step with each other."""

import importlib.metadata
import itertools
import os
import re
import sys
import tomllib
from pathlib import Path

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rn50.cluster import cuda
from scripts import pin_requirements
from tests.support import jobs
from tests.support.data import ROOT


def test_imports_point_one_way():
    task = jobs.Task([Path(sys.executable).with_name("lint-imports"), "--no-cache"]).expect()
    assert ", 0 broken" in task.out


def test_requirements_pin_every_dependency_within_its_range():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = dict(re.sub(r"\[.*\]", "", line).split("==") for line in lines if line[0] != "#")
    for wanted in pin_requirements.declared():
        if not wanted.marker or wanted.marker.evaluate({"platform_machine": "x86_64"}):
            assert pins[canonicalize_name(wanted.name)] in wanted.specifier


def test_every_library_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (own for extra, own in project["optional-dependencies"].items() if extra != "dev")
    lines = itertools.chain(project["dependencies"], *extras)
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    graph = grimp.build_graph(
        "rn50", "input_pipeline", include_external_packages=True, cache_dir=None
    )
    imported = {module.partition(".")[0] for module in graph.modules} - sys.stdlib_module_names
    providers = importlib.metadata.packages_distributions()
    for module in imported - {"input_pipeline", "rn50", "torch"}:  # It only opens `.pth` files.
        assert declared & set(map(canonicalize_name, [module, *providers[module]])), module


def test_the_demo_data_is_at_most_4_mb():
    assert sum(path.stat().st_size for path in (ROOT / "rn50/demo_data").glob("*")) <= 4e6


def test_make_says_how_to_get_a_python(tmp_path):
    task = jobs.Task(["make", "setup", f"VENV={tmp_path}/venv", "PYTHON=false"]).expect(2)
    assert "needs Python 3.11, 3.12 or 3.13" in task.out


@pytest.mark.parametrize(
    ("cards", "extras"),
    [
        *(("7.0", "dev,cuda-legacy"), ("8.0 6.0", "dev,cuda-legacy"), ("7.5", "dev,cuda")),
        *(("10.0", "dev,cuda13"), ("9.0 10.3", "dev,cuda13"), ("12.0", "dev,cuda")),
    ],
)
def test_make_picks_the_cuda_that_suits_the_cards(cards, extras, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '%s\\n' {cards}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MAKEFLAGS": ""}
    task = jobs.Task(["env", "-u", "CUDA", "make", "-n", "setup", f"VENV={tmp_path}/venv"], env)
    assert f'".[{extras}]"' in task.expect().out
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert cuda.LEGACY_CUDNN in project["optional-dependencies"]["cuda-legacy"]
    assert cuda.SAFE_CUBLAS in project["optional-dependencies"]["cuda13"]
