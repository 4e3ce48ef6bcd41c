"""Defines kinds of job, as fields of a `Scenario`, in which some broken rules show soon."""

from tests.simulation.scenario import AMPLE_SHARDS

UNSAVED = {
    "steps": 20,
    "step_seconds": 1.5,
    "save_seconds": 0.1,
    "stop_at": None,
    "every": "never",
    "every_steps": None,
    "manual_saves": (),
}
"""A long job that saves only when it is asked to."""

RACING = UNSAVED | {"workers": 2, "step_seconds": 0.2, "synchronised": False, "every": "2s"}
"""A job whose ranks drift apart, and whose steps are about as short as a sync round."""

SAVING = UNSAVED | {"workers": 1, "steps": 8, "step_seconds": 0.6, "every_steps": 1}
"""A job that saves at every step."""

LAGGING = {
    "workers": 2,
    "peer_copies": True,
    "memory_shards": AMPLE_SHARDS,
    "storage": "throttled",
    "steps": 14,
    "step_seconds": 1.5,
    "save_seconds": 0.5,
    "stop_at": None,
    "every_steps": 2,
}
"""A job whose saves are in its pods long before they are in the storage."""

FREQUENT = LAGGING | {
    "frequent": True,
    "frequent_percent": 50,
    "storage": "quick",
    "synchronised": True,
    "save_seconds": 0.1,
    "every": "3600s",
    "every_steps": None,
    "manual_saves": (),
}
"""A job that makes a frequent save at every step or two, and no other until its end."""

PROBED = UNSAVED | {
    "probes": True,
    "workers": 3,
    "ranks_per_worker": 1,
    "min_workers": None,
    "spares": 1,
    "node_seconds": 40,
    "synchronised": True,
    "frequent": False,
}
"""A job with a spare, for which a new node is slow to come."""

RESCUED = PROBED | {
    "rescue": True,
    "peer_copies": True,
    "memory_shards": AMPLE_SHARDS,
    "storage": "quick",
    "steps": 10,
    "step_seconds": 0.6,
}
"""A job that only a rescue keeps from losing all of its steps."""
