"""Notices a lost node or a frozen worker, by probing the job's other pods over TCP."""
