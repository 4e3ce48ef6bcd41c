"""Learns about the training script by inspecting the running Python process.

An unchanged script tells laststep nothing about its loop or about objects that it forgot to pass to
its `State`, and yet both decide whether a resume is exact. Every technique that depends on the
interpreter's internals for that purpose is kept in this folder. `heap` finds live objects by their
class. `script` reads the stack, the bytecode and the source around a call, and `effects` works out
what some statements would change. On these two, `loop_body` builds the checks of the code after
`job.advance()`. `iterators` reads and writes the counts inside `enumerate`, `islice` and `zip`,
with which `counters` saves and restores the counters around a Loader.
"""
