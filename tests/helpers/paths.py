"""Where the tests find the project's files."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = ROOT / "tests"
STORED = TESTS / "stored"
NATIVE = TESTS / "helpers" / "native"
OTHERS = TESTS / "helpers" / "others"
