"""Writes tensors and Python values to a checkpoint's files, and reads them back.

- `values` converts Python values to JSON and back.
- `collector` gathers their tensors and picks the pieces that this rank writes.
- `tensors` describes those pieces, and `flat_ranges` those of FSDP1.
- `wrappers` looks into tensor subclasses, and `subclasses` converts them to JSON and back.
- `writer` runs a save. `file_plan` divides the pieces into files, `threads` and `files` do the I/O,
  and `finite` checks for NaN and infinity.
- `frozen` writes frozen weights once, and `fingerprints` shows that they have not changed.
- `snapshot` copies the pieces into `buffers`, which are files of the `pool` in the memory tier, or
  else the private buffer of `staging`.
- `restorer` reads the tensors back.

The file format is defined in `laststep_common.formats`.
"""
