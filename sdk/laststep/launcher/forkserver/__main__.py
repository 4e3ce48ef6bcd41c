"""Runs the fork server, as `python OPTIONS __main__.py CHANNEL COMMAND...`.

CHANNEL is the file descriptor of a socket to the launcher.
"""

import sys

if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]

    from laststep.launcher.forkserver.forking import main

    main(int(sys.argv[1]), sys.argv[2:])
