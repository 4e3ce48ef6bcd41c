"""Runs the command for `python -m laststep_cli`."""

from laststep_cli.main import app

app(prog_name="laststep")
