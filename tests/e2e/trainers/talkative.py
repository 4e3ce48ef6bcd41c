"""Runs plain.py with log lines and a metric that contain terminal escapes and markup."""

import os

import plain

import laststep

MARKUP = "[red]<script>alert(1)</script>"
ESCAPES_AND_MARKUP = f"\x1b]0;title\x07{MARKUP}"
join, note, jobs = laststep.join, plain.ControlFolder.note, []


def joined(state):
    jobs.append(join(state))
    return jobs[0]


def noted(control, event, **details):
    rank = os.environ["RANK"]
    if event == "step":
        jobs[0].report(**{"loss": 1 / details["step"], MARKUP: 7.0})
        print(f"rank {rank} did step {details['step']}")
    elif event == "joined":
        print(f"\x1b[32mrank {rank} joined\x1b[0m at {details['step']} {ESCAPES_AND_MARKUP}")
    note(control, event, **details)


laststep.join, plain.ControlFolder.note = joined, noted
plain.main()
