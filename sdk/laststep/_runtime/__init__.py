"""Runs a rank's part in the job: the agreement on a sync step, and the session with the sidecar.

`sync_state`, `training_thread` and `rank_io` are the core, which does no I/O. The other modules
connect that core to threads, sockets and frameworks.
"""
