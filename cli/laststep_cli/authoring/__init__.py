"""Implements `laststep init` and `laststep convert`, which write TrainingJob manifests."""
