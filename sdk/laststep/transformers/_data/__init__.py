"""Resumes the Trainer's data in the middle of an epoch.

`epochs` follows the Trainer's epochs, and gives it the `TrainingData` of `training_data` in place
of its DataLoader. `position` is the pure arithmetic of where an epoch goes on, also when the batch
size has changed. `batches` fingerprints a batch, and prepares seeded collators.
"""
