"""Runs a script of helpers/others in the environment of the tool that it drives."""

import json
import os
import subprocess

import pytest

from tests.helpers import tiny
from tests.helpers.paths import OTHERS

IDS = tiny.IDS[:24]


def python_of(tool):
    """Return the tool's Python, or skip the test if no variable names one."""
    variable = f"QTOOL_TEST_{tool.upper()}"
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return os.environ[variable]


def run(tool, *arguments, script=None):
    command = [python_of(tool), OTHERS / (script or f"run_{tool}.py"), json.dumps(IDS), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
