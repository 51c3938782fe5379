"""The tests install with uv, which must take its packages from where pip would."""

import os
import sys
import zipfile

import pytest

from tests.helpers import uv_install
from tests.helpers.installing import Environment, run
from tests.helpers.paths import ROOT


def write_wheel(folder, version):
    with zipfile.ZipFile(folder / f"tiny-{version}-py3-none-any.whl", "w") as wheel:
        info = f"tiny-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.mark.slow
def test_it_follows_pips_file_and_pips_variables_override_that(tmp_path):
    for version in ("1.0", "2.0"):
        write_wheel(tmp_path, version)
    (tmp_path / "cap.txt").write_text("tiny<2")
    (tmp_path / "pip.conf").write_text(
        f"[global]\nno-index = true\nfind-links = absent\n[install]\nconstraint = {tmp_path / 'cap.txt'}\n"
    )
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_"))}
    variables |= {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "PIP_FIND_LINKS": str(tmp_path)}
    environment = Environment.create(tmp_path / "environment")
    options = ["--no-cache", "--python", environment.folder / "bin/python"]
    run(sys.executable, "-m", uv_install.__name__, *options, "tiny", cwd=ROOT, env=variables)
    assert [path.name for path in environment.packages.glob("tiny-*")] == ["tiny-1.0.dist-info"]
