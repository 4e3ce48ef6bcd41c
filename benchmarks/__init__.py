"""Measures laststep against its targets and its peers. `python -m benchmarks` runs them."""
