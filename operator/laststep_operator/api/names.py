"""The names by which the operator and the command find things in a cluster. Imports nothing."""

GROUP = "laststep.dev"
VERSION = "v1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "TrainingJob"
PLURAL = "trainingjobs"

JOB_LABEL = f"{GROUP}/job"
WORKER_LABEL = f"{GROUP}/worker"
TRAINER_ANNOTATION = f"{GROUP}/trainer"
SIDECAR_CONTAINER = "laststep-sidecar"
LEASE_NAME = "laststep-operator"

DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
