"""Works out from a job's records in etcd which phase the job is in."""

PHASES = ("training", "round", "save", "commit", "restart")


def phase(records):
    """Returns the entry of `PHASES` that describes what the job is doing now."""
    attempt, rounds, checkpoint_state = records.attempt, records.rounds, records.checkpoint_state
    if not (
        attempt
        and attempt.stage == "running"
        and rounds
        and rounds.gate == "open"
        and checkpoint_state
    ):
        return "restart"
    if checkpoint_state.last and checkpoint_state.last.save.interrupts:
        return "restart"
    if rounds.open:
        return "round"
    reports = records.member_reports()
    written = all(
        any(r.save.ordinal >= checkpoint_state.settled for r in each.results) for each in reports
    )
    if written:
        return "commit"
    settled_step = checkpoint_state.last.save.step if checkpoint_state.last else -1
    decided = any(each.saves and each.step > settled_step for each in rounds.decisions)
    if decided or any(report.saves_begun > checkpoint_state.settled for report in reports):
        return "save"
    if any({"startup", "restore"} & set(report.activities) for report in reports):
        return "restart"
    # Checksums and retention are a commit's last part.
    return "commit" if checkpoint_state.tidied < checkpoint_state.settled else "training"
