"""Runs a script unchanged up to a step limit that a test sets: `leashed.py FOLDER SCRIPT...`.

In `job.report`, a rank whose count has reached the number in FOLDER/limit waits for a higher one.
"""

import runpy
import sys
import time
from pathlib import Path

from laststep.job import Job


def main():
    folder, report = Path(sys.argv[1]), Job.report

    def report_and_wait(job, **metrics):
        report(job, **metrics)
        while job.step >= int((folder / "limit").read_text()):
            (folder / f"waiting-{job.step}-{job.rank}").touch()
            time.sleep(0.1)

    Job.report = report_and_wait
    del sys.argv[:2]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
