"""Tests whole jobs on a real control plane, with the real operator, etcd and sidecars."""
