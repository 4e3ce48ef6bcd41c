"""The key-value store: its interface, and the implementations in memory and on etcd."""
