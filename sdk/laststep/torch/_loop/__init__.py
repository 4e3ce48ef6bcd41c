"""Follows the script's loop over a `Loader`, to know which batches the steps have used."""
