"""Carries out a rank's part in a rescue. `laststep_common.protocol.rescue` defines the terms.

- `rescuer` keeps a boundary after each step, and writes one when the sidecar orders it.
- `copier` defines what that needs from a framework's adapter.
- `partners` connects each rank to its partner, and carries the records.

`_runtime.rescue_state` makes the decisions.
"""
