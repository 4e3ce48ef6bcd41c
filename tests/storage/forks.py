"""Forks `laststep` commands from a process that has imported them, which is most of their cost."""

import contextlib
import functools
import json
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from tests.support import children
from tests.support.wait import until


@functools.cache
def _requests():
    reading, writing = os.pipe()
    log = Path(tempfile.mkdtemp(prefix="laststep-forks-"), "log")
    command = [sys.executable, "-m", __name__, reading]
    server = children.spawn(command, log, pass_fds=[reading], cwd=Path(__file__).parents[2])
    os.close(reading)
    return server, os.fdopen(writing, "w", buffering=1)


class Command:
    """Its output goes to `folder/log`."""

    def __init__(self, arguments, folder):
        self._folder = folder
        (folder / "log").touch()
        request = [list(map(str, arguments)), str(folder), dict(os.environ)]
        _requests()[1].write(json.dumps(request) + "\n")

    def poll(self):
        path = self._folder / "exit-code"
        return int(text) if path.exists() and (text := path.read_text()) else None

    def wait(self, timeout):
        until(lambda: self.poll() is not None, timeout, "the command to exit")
        return self.poll()

    def kill(self):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, ValueError):
            os.kill(int((self._folder / "pid").read_text()), signal.SIGKILL)


def _serve(requests):
    import laststep_cli.run  # noqa: F401
    import laststep_sidecar.storage.backends.bucket  # noqa: F401
    from laststep_sidecar.worker import verifier

    verifier.VISIBILITY_SECONDS = 0.0  # these workers share one disk, with no stale caches

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in requests:
        if os.fork() == 0:
            arguments, folder, environ = json.loads(line)
            code = 70
            try:
                _become(arguments, Path(folder), environ)
            except SystemExit as ending:
                code = ending.code or 0
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                Path(folder, "exit-code").write_text(str(code))
                os._exit(0)


def _become(arguments, folder, environ):
    from laststep_cli.main import app
    from laststep_common.process_tree import die_with_parent

    os.setsid()
    die_with_parent(signal.SIGKILL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    (folder / "pid").write_text(str(os.getpid()))
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    for descriptor in 1, 2:
        os.dup2(log, descriptor)
    os.environ.clear()
    os.environ.update(environ)
    tempfile.tempdir = None
    app(arguments)


if __name__ == "__main__":
    import laststep_cli.main  # noqa: F401

    _serve(os.fdopen(int(sys.argv[1])))
