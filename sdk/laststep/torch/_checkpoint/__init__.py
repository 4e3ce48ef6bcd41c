"""Writes tensors and values to a checkpoint's files, and reads them back.

In a save, `values` turns Python values into JSON and hands their tensors to the `collector`, which
picks this rank's *share*: the pieces of `tensors` that this rank writes. The `writer` copies the
share into a `staging` buffer, checks that the weights are `finite`, and has background `threads`
write the `files`. In a load, `values` decodes the JSON and the `restorer` fills the tensors. The
format itself is defined in `laststep_common.formats`.
"""
