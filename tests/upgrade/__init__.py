"""Tests an upgrade from an earlier commit to this checkout while jobs run."""
