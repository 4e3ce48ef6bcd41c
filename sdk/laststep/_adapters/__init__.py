"""What the adapters for PyTorch, Transformers, Lightning and JAX have in common."""
