"""Makes an example start from another run's checkpoint."""

from tests.frameworks.examples import manifest_of


def starting_from(example, source, **checkpoint):
    """Returns the patch of an example's spec that mounts `source` and names it in `initFrom`."""
    pod = manifest_of(example)["spec"]["template"]["spec"]
    pod["containers"][0]["volumeMounts"].append({"name": "source", "mountPath": str(source)})
    pod["volumes"].append({"name": "source", "persistentVolumeClaim": {"claimName": "source"}})
    return {"checkpoint": {"initFrom": str(source), **checkpoint}, "template": {"spec": pod}}
