"""Implements the fork server, which imports `spec.preload` once and forks each attempt's ranks.

As with multiprocessing's "forkserver" start method, a forked rank skips the slow imports. A rank
that is started as a new process instead has a cold start. This code runs in the command's own
Python, and the launcher talks to it through `forkserver_client`.

`forking` is the main program. During the imports, `fork_safety` and `rank_variables` look for
reasons not to fork. `prefork` then keeps idle processes ready. In a forked rank, `seeds`,
`rank_variables` and `program` make everything look as it does after a cold start, while
`rendezvous` and `fast_exit` shorten the start and the exit.
"""
