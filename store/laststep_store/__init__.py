"""Provides the store (`kv`), and the typed records that a job keeps in it (`schema`)."""
