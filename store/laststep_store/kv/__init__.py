"""Defines the key-value store's interface, and implements it in memory and on etcd."""
