"""Renders the CRD's schema as plain JSON Schema, for editors and tools such as kubeconform."""

import json
from typing import Any

from laststep_operator.api import names, values

Schema = dict[str, Any]


def render(crd_schema: Schema) -> str:
    """Returns the text of a JSON Schema file that describes a TrainingJob's manifest."""
    root = _plain(crd_schema)
    fields = root["properties"]
    fields["apiVersion"]["enum"], fields["kind"]["enum"] = [names.API_VERSION], [names.KIND]
    fields["metadata"]["additionalProperties"] = True
    fields["status"] = {"type": "object", "description": "Written by the operator."}
    every = fields["spec"]["properties"]["checkpoint"]["properties"]["every"]
    every["pattern"] = f"^(auto|never)$|{values.DURATION_PATTERN}"
    root["required"] = ["apiVersion", "kind", "metadata", "spec"]
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": names.KIND}
    return json.dumps(header | root, indent=2) + "\n"


def _plain(given: Schema) -> Schema:
    """Returns a schema without Kubernetes' extensions.

    The CEL rules are dropped, except that the rule for a duration becomes a `pattern`.
    """
    schema = {key: value for key, value in given.items() if not key.startswith("x-kubernetes-")}
    if given.get("x-kubernetes-int-or-string"):
        schema["type"] = ["integer", "string"]
    if values.takes_duration(given):
        schema["pattern"] = values.DURATION_PATTERN
    for key in "items", "additionalProperties":
        if key in given:
            schema[key] = _plain(given[key])
    if "properties" in given:
        schema["properties"] = {name: _plain(field) for name, field in given["properties"].items()}
        schema["additionalProperties"] = "x-kubernetes-preserve-unknown-fields" in given
    return schema
