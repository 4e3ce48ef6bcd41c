"""Runs the checks and prints the report. Arguments, such as `-k NAME`, go to pytest."""

import sys
from pathlib import Path

import pytest

OPTIONS = ["-p", "tests.gpu.plugin", "--override-ini", "python_files=check_*.py"]

if __name__ == "__main__":
    sys.exit(pytest.main([*OPTIONS, str(Path(__file__).parent), *sys.argv[1:]]))
