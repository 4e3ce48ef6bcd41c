"""How ranks are arranged: DDP, meshes, and the change from one size to another."""
