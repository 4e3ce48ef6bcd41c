"""Makes all of the operator's decisions about a job, as pure functions. Start at `planner.plan`.

- `attempt/` decides when an attempt ends and what follows. It holds the failure policy.
- `preemption/` turns notices and changes of the spec into save requests and handovers.
- `pods/` decides which pods a job has.
- `status/` renders the status, its conditions and the Events. The other three never import it.
"""
