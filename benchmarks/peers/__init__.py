"""Measures checkpoints that go to the memory of peers first. `rows.py` lists the rows."""
