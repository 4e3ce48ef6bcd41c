"""Checks that a resumed run continues exactly, during a job and in `laststep drill`.

`findings` collects the edits and differences that any part of the library reports. In a job,
`recorder` records a few steps after each checkpoint, so that the sidecar can compare them if they
are trained again. It sees the model's input through `step_hooks`, and computes checksums with
`digests`. In a drill, `drill_probe` records every step, with the script's variables from
`drill_variables`.
"""
