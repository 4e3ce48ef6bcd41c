"""A job's keys and records, and a typed cache of them."""
