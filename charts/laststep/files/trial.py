"""Runs one small TrainingJob for `helm test`, which exercises the operator, store and sidecar.

Usage: trial.py MANIFEST, as JSON. Prints what the job waits for, and deletes it when it has ended.
"""

import json
import os
import signal
import sys
import time
from typing import Any

from kubernetes import client, config


def main(text: str) -> None:
    """Creates the TrainingJob in the JSON `text`, and exits with 0 if the job succeeds."""
    manifest = json.loads(text)
    if "KUBECONFIG" in os.environ:
        config.load_kube_config()  # type: ignore[no-untyped-call]
    else:
        config.load_incluster_config()  # type: ignore[no-untyped-call]
    jobs: Any = client.CustomObjectsApi()
    place = "laststep.dev", "v1", manifest["metadata"]["namespace"], "trainingjobs"
    name = jobs.create_namespaced_custom_object(*place, manifest)["metadata"]["name"]
    try:
        printed = phase = ""
        while phase not in ("Succeeded", "Failed"):
            time.sleep(1)
            status = jobs.get_namespaced_custom_object(*place, name).get("status")
            phase = status["phase"] if status else ""
            line = f"{phase}: {status.get('message')}" if status else "No operator has answered"
            if line != printed:
                print(printed := line, flush=True)
    finally:
        jobs.delete_namespaced_custom_object(*place, name)
    sys.exit(phase != "Succeeded")


if __name__ == "__main__":
    # The pod's deadline comes as SIGTERM, which process 1 ignores unless it has a handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The job did not end in time"))
    main(sys.argv[1])
