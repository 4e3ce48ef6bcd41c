"""Manages the operator's use of etcd: one watch, and each namespace's access and share."""
