"""Starts, supervises and restarts the ranks of one worker, as PID 1 of the trainer's container.

`supervisor` is the main loop: it applies the sidecar's orders, and reports the ranks' exits. For
each attempt, `environment` builds the commands and variables, `rank_processes` starts, kills and
reaps the processes, and `output` relays what they print. With `spec.preload`, `forkserver_client`
gets the ranks from the fork server, whose own code is in `forkserver`. With `launch: PerWorker`,
`startup/sitecustomize.py` loads `torchrun`, `deepspeed_launcher` or `trl_command` into the
command's own launcher, where they use `rank_monitor`. With `spec.attach` it loads
`laststep._attach`, and `attach_watch` checks that this has worked. Ranks import only `pod_sigterm`.
The launcher runs in the user's image, so it needs only the standard library.
"""
