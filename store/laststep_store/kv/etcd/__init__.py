"""The key-value store on etcd, and the administration of its users and quota."""
