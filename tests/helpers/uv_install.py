"""Installs packages with uv, from wherever pip would take them.

    python -m tests.helpers.uv_install ARGUMENTS

uv takes seconds where pip takes minutes, but it does not read pip's configuration, which may name a mirror, a
folder of wheels or a certificate. The Makefile runs this before anything but pip and uv is installed.
"""

import ast
import os
import subprocess
import sys

# Each of pip's settings has a variable that uv reads, and a separator that uv expects between its values.
_VARIABLES = {
    "index-url": ("UV_INDEX_URL", None),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "constraint": ("UV_CONSTRAINT", " "),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", None),
    "client-cert": ("SSL_CLIENT_CERT", None),
    "proxy": ("ALL_PROXY", None),
}
_SECTIONS = ("global", "install", ":env:")  # A later one overrides an earlier one.


def pip_settings():
    """Return what `pip install` takes from its files and from the environment."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    listed = dict(line.split("=", 1) for line in listing.splitlines())
    return {
        key.removeprefix(f"{section}."): ast.literal_eval(value)
        for section in _SECTIONS
        for key, value in listed.items()
        if key.startswith(f"{section}.")
    }


def uv_variables(settings):
    """Return the environment in which uv follows these settings of pip's."""
    variables = {"UV_INDEX_STRATEGY": "unsafe-best-match"}  # As pip does, it chooses among all the indexes.
    for setting, (name, separator) in _VARIABLES.items():
        value = settings.get(setting)
        if value:
            variables[name] = separator.join(value.split()) if separator else value
    return variables


def main(arguments):
    settings = pip_settings()
    command = [sys.executable, "-m", "uv", "pip", "install", *arguments]
    if settings.get("no-index", "").lower() in ("1", "on", "true", "yes"):
        command.append("--no-index")
    # What has been set for uv itself wins.
    return subprocess.call(command, env=uv_variables(settings) | dict(os.environ))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
