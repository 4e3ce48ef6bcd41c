"""Implements the key-value store on etcd, and administers etcd's users and disk space."""
