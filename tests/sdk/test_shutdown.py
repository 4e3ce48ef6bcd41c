"""SIGTERM to every process of a pod at once, and to one of them alone, below a real launcher."""

import contextlib
import signal
import sys
import textwrap

import psutil
import pytest

from tests.sdk.launchers import LAUNCH
from tests.support.wait import until

# The test stands in for the sidecar, so the rank does by itself what `join` does for signals.
PRELUDE = """
import multiprocessing, os, re, signal, subprocess, sys, time
from pathlib import Path
import laststep
from laststep._shutdown.rank import hold_sigterm
from laststep_common import stack_dump

def join():
    stack_dump.print_on_signal()
    hold_sigterm()

def await_test():
    print("ready", os.getpid())
    while not Path(__file__).with_name("go").exists():
        time.sleep(0.01)

def echo(pipe):
    while True:
        pipe.send(pipe.recv())

def start_child(target=echo, method="fork"):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=target, args=[theirs], daemon=True)
    child.start()
    theirs.close()
    return child, ours

def answers(pipe):
    pipe.send("alive")
    return pipe.recv()
"""


class Pod:
    def __init__(self, start, folder, body, wrapper=(), definitions="", per_worker=False, **env):
        self._folder, script = folder, folder / "train.py"
        main = textwrap.indent(textwrap.dedent(body), "    ")
        script.write_text(
            f"{PRELUDE}{textwrap.dedent(definitions)}\nif __name__ == '__main__':\n{main}"
        )
        self.launcher = start([*(wrapper or [sys.executable]), str(script)], **env)
        self.launcher.launch(per_worker=per_worker, workers=1, worker=0, master_port=self._port())

    def _port(self):
        return self.launcher.status.port

    def rank(self):
        def ready():
            return [line for line in self.launcher.lines(0) if line.startswith("ready")]

        until(ready, timeout=300)
        return psutil.Process(int(ready()[0].split()[1]))

    def shut_down(self):
        """Signal the launcher last, so that the others cannot yet know that it is for all."""
        self.rank()
        launcher = psutil.Process(self.launcher.process.pid)
        for process in [*launcher.children(recursive=True), launcher]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        self.launcher.until(lambda status: status.terminating)

    def finish(self):
        """Let the script go on. Returns its exit codes and what else it has printed."""
        (self._folder / "go").touch()
        codes = [exit.code for exit in self.launcher.exits()]
        self.launcher.order(exit_code=0)
        self.launcher.process.wait(60)
        return codes, [line for line in self.launcher.lines(0) if not line.startswith("ready")]


@pytest.fixture
def pod(start, tmp_path):
    return lambda body, **options: Pod(start, tmp_path, body, **options)


SAVES = "join(); await_test(); print('saved'); sys.exit(75)"
WRAPPERS = {
    "none": [],
    "a shell": ["sh", "-c", '"$@"; exit $?', "sh", sys.executable],
    "two shells": [*["sh", "-c", '"$@"; exit $?', "sh"] * 2, sys.executable],
    "a shell with a trap": ["sh", "-c", 'trap "exit 143" TERM; "$@" & wait', "sh", sys.executable],
    "tee": ["sh", "-c", '"$@" 2>&1 | tee /dev/null', "sh", sys.executable],
    "timeout": ["timeout", "600", sys.executable],
}


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_a_rank_outlives_a_sigterm_to_all_and_its_own_exit_is_reported(pod, wrapper):
    running = pod(SAVES, wrapper=wrapper)
    running.shut_down()
    assert running.finish() == ([75], ["saved"])


def test_a_forked_rank_outlives_its_fork_server_and_no_cold_start_is_reported(pod):
    running = pod(SAVES, LASTSTEP_PRELOAD="laststep")
    running.shut_down()
    assert running.finish() == ([75], ["saved"])
    assert running.launcher.status.cold is None


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_outlive_a_sigterm_to_all_and_can_still_be_terminated(pod, method):
    running = pod(f"""
        children = [start_child(method="{method}")]
        join()
        children.append(start_child(method="{method}"))
        for _, pipe in children:
            answers(pipe)
        await_test()
        for child, pipe in children:
            print(answers(pipe))
            child.terminate()
            child.join()
            print(child.exitcode)
    """)
    running.shut_down()
    assert running.finish() == ([0], ["alive", "-15"] * 2)


@pytest.mark.slow
def test_loader_workers_and_torchrun_outlive_a_sigterm_to_all(pod):
    body = """
        from torch.utils.data import DataLoader
        batches = iter(DataLoader(range(20), num_workers=2))
        first = [int(next(batches)) for _ in range(2)]
        join()
        await_test()
        print(first + [int(batch) for batch in batches] == list(range(20)))
        sys.exit(75)
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    running = pod(body, wrapper=torchrun, per_worker=True)
    running.shut_down()
    codes, lines = running.finish()
    assert (codes, lines[-1]) == ([75], "True")


HANDLER = "signal.signal(signal.SIGTERM, lambda *_: (print('handler'), sys.exit(7)))"
HANDLERS = {"set before join": f"{HANDLER}; join()", "set after join": f"join(); {HANDLER}"}


@pytest.mark.parametrize("set_up", HANDLERS.values(), ids=HANDLERS)
def test_the_scripts_handler_runs_after_the_save(pod, set_up):
    running = pod(f"{set_up}; await_test(); print('saved'); sys.exit(75)")
    running.shut_down()
    assert running.finish() == ([75], ["saved", "handler"])


@pytest.mark.parametrize(
    ("set_up", "code"), [("join()", -signal.SIGTERM), (HANDLERS["set after join"], 7)]
)
def test_a_sigterm_to_a_rank_alone_has_its_usual_effect(pod, set_up, code):
    running = pod(f"{set_up}; await_test()")
    running.rank().terminate()
    assert [exit.code for exit in running.launcher.exits()] == [code]
    assert not running.launcher.status.terminating


def test_a_sigterm_to_a_shell_alone_still_ends_the_rank_behind_it(pod):
    running = pod(SAVES, wrapper=WRAPPERS["a shell"])
    (rank := running.rank()).parent().terminate()
    assert [exit.code for exit in running.launcher.exits()] == [-signal.SIGTERM]
    assert not rank.is_running()


def test_a_rank_that_never_joins_gets_its_notice_though_its_shell_has_died(pod):
    body = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
        await_test()
    """
    running = pod(body, wrapper=WRAPPERS["a shell"])
    rank = running.rank()
    running.shut_down()
    until(lambda: rank.ppid() == running.launcher.process.pid)
    running.launcher.order(launch=LAUNCH, signal="SIGUSR1")
    assert [exit.code for exit in running.launcher.exits()] == [7]


CHILDREN = """
def with_handler(pipe):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    pipe.send("begun")
    time.sleep(600)

def holding_the_gil(pipe):
    import ctypes
    libc = ctypes.PyDLL(None)  # its calls keep the GIL
    libc.kill(os.getppid(), signal.SIGUSR1), libc.sleep(600)

def with_a_program(pipe):
    program = subprocess.Popen(["sleep", "600"])
    program.terminate()
    pipe.send(program.wait())
"""


def test_terminate_runs_a_childs_handler_ends_a_stuck_child_and_ends_a_childs_program(pod):
    body = """
        join()
        child, pipe = start_child(with_handler)
        pipe.recv(); child.terminate(); child.join()
        print(child.exitcode)

        # Any thread may get the signal, so a mask on this one would not hold it back.
        import threading
        is_stuck = threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: is_stuck.set())
        child, pipe = start_child(holding_the_gil)
        while not is_stuck.is_set(): os.sched_yield()
        child.terminate(); child.join()
        print(child.exitcode < 0)

        print(start_child(with_a_program)[1].recv())
    """
    assert pod(body, definitions=CHILDREN).finish() == ([0], ["7", "True", "-15"])


def test_a_sigterm_from_elsewhere_ends_a_child_of_a_pod_that_has_no_notice(pod):
    body = """
        child, pipe = start_child()
        join(); answers(pipe); await_test(); child.join()
        print(child.exitcode)
    """
    running = pod(body)
    (child,) = running.rank().children()
    child.terminate()
    assert running.finish() == ([0], ["-15"])


def test_join_handles_sigterm_and_shows_the_script_its_own_handler(rig):
    (rank,) = rig.start(workers=1)
    rank.run("import signal")
    assert rank.do("signal.getsignal(signal.SIGTERM) is signal.SIG_DFL")
    status = rank.do("Path('/proc/self/status').read_text()")
    caught = int(status.partition("SigCgt:")[2].split()[0], 16)
    assert caught >> (signal.SIGTERM - 1) & 1
