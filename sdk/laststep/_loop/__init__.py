"""Follows the script's training loop: when it begins, its iterations, and how it ends.

`steps` is the iterator behind `job.steps()`. `exit_hook` makes the final checkpoint of a script
that forgets `job.finish()`.

The other modules inspect the interpreter, and are kept together here for that reason. An
ordinary loop must resume exactly with no call added to it, and Python has no API for what that
takes:

- `bytecode` reads the caller's instructions, to tell `break` from an exception.
- `wrappers` searches the heap for the `zip`, `enumerate` or `islice` around the steps.
- `sequences` looks into the iterators that are zipped with the steps, to move them on a resume.
- `iterator_fields` writes to `enumerate` and `islice` with ctypes, as they cannot be moved.
- `start` uses `sys.settrace` until a loop around `job.advance()` begins, which no call marks.
- `frames` reads the stack and the script's source for them.

tests/sdk/test_python_versions.py checks the reading of bytecode on the oldest supported Python.
"""
