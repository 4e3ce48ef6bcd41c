"""Generates the CRD, the editors' schema and the field reference from the API's models."""
