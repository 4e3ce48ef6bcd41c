"""Defines the TrainingJob resource: its model, its validation and the generators of its CRD."""
