"""Runs the benchmarks in turn, each with its defaults. Keep the machine idle meanwhile."""

import argparse
import subprocess
import sys

NAMES = (
    "checkpoint",
    "dcp",
    "upload",
    "peers",
    "advance",
    "resume_check",
    "loader_resume",
    "sync",
    "calm",
    "stacks",
    "false_alarms",
    "lightning_stall",
    "restart",
    "handover",
    "goodput",
    "scale_job",
    "scale_fleet",
    "operator_start",
    "scale_sidecar",
    "listing",
)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(NAMES)}")
    names = parser.parse_args().names or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]}; there are {', '.join(NAMES)}")
    crashed = []
    for name in names:
        print(f"\n== {name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
            crashed.append(name)
    if crashed:
        sys.exit(f"Did not finish: {', '.join(crashed)}")


if __name__ == "__main__":
    main()
