"""Writes tensors and Python values to a checkpoint's files, and reads them back.

- `values` converts Python values to JSON and back.
- `collector` gathers their tensors and picks the pieces that this rank writes.
- `tensors` describes those pieces.
- `writer` runs a save, with `staging` for the buffer, `threads` and `files` for the I/O, and
  `finite` for the check for NaN and infinity.
- `restorer` reads the tensors back.

The file format is defined in `laststep_common.formats`.
"""
