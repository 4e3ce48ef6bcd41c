"""What a job is in the middle of, by its records."""

PHASES = ("training", "round", "save", "commit", "restart")


def phase(records):
    attempt, rounds, ledger = records.attempt, records.rounds, records.ledger
    if not (attempt and attempt.stage == "running" and rounds and rounds.gate == "open" and ledger):
        return "restart"
    if ledger.last and ledger.last.save.interrupts:
        return "restart"
    if rounds.open:
        return "round"
    reports = records.member_reports()
    written = all(any(r.save.ordinal >= ledger.settled for r in each.results) for each in reports)
    if written:
        return "commit"
    settled_step = ledger.last.save.step if ledger.last else -1
    decided = any(each.saves and each.step > settled_step for each in rounds.decisions)
    if decided or any(report.saves_begun > ledger.settled for report in reports):
        return "save"
    if any({"startup", "restore"} & set(report.activities) for report in reports):
        return "restart"
    # Checksums and retention are a commit's last part.
    return "commit" if ledger.tidied < ledger.settled else "training"
