"""Writes tensors and values to a checkpoint's files, and reads them back."""
