"""Defines a job's keys and records in etcd, a typed cache of them, and their state machines."""
