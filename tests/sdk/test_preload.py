"""`spec.preload`: a forked rank must be like a cold one, or start cold and say why."""

import contextlib
import gzip
import inspect
import json
import os
import random
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import numpy
import psutil
import pytest
import torch

from laststep.launcher.forkserver import rendezvous
from laststep_common import invocation
from laststep_common.invocation import Invocation, NotForkable
from laststep_common.protocol.messages import PRELOAD_VARIABLE, RANKS_VARIABLE
from tests.sdk.launchers import LAUNCH
from tests.sidecar.rig import PATIENCE, until
from tests.support import children

EARLY = "import os, sys, __main__ as main\nPID, PATH = os.getpid(), sys.path[0]\n"
IDLE = "import early, os, time; print(os.getpid(), early.PID); time.sleep(600)"


@pytest.fixture
def warm(start, tmp_path, monkeypatch):
    """A launcher that preloads early.py, beside train.py in its working directory."""
    monkeypatch.chdir(tmp_path)

    def launcher(script, early="", command=("python", "train.py"), ranks=1, **environment):
        (tmp_path / "train.py").write_text(script)
        (tmp_path / "early.py").write_text(EARLY + early)
        (tmp_path / "log").write_text("")
        variables = {PRELOAD_VARIABLE: "early", RANKS_VARIABLE: str(ranks), **environment}
        return start(
            [sys.executable if word == "python" else word for word in command], **variables
        )

    return launcher


def pids(line):
    """Of the rank, and of the process that did its imports."""
    return tuple(map(int, line.split()))


def sessions(launcher):
    """Of its descendants, by pid."""
    found = {}
    for process in psutil.Process(launcher.process.pid).children(recursive=True):
        with contextlib.suppress(ProcessLookupError):
            found[process.pid] = os.getsid(process.pid)
    return found


LOOK = """
import early, gc, json, os, signal, sys
import __main__
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
print(json.dumps({
    "forked": early.PID != os.getpid(),
    "arguments": [sys.argv, sys.orig_argv, str(sys.flags), sys.warnoptions, sys._xoptions],
    "path": [early.PATH, sys.path],
    "main": [vars(__main__) is globals(), early.main is __main__, sorted(globals())],
    "file": [globals().get("__file__"), __package__, __spec__ and __spec__.name],
    "variables": {k: v for k, v in os.environ.items() if not k.startswith("LASTSTEP_")},
    "streams": [sys.stdin.read(), sys.stdout.write_through, os.listdir("/proc/self/fd")],
    "process": [os.getsid(0) == os.getpid(), gc.get_threshold(), status["Name"], status["Threads"]],
    "signals": [str(signal.getsignal(number)) for number in range(1, 32)],
}))
"""
FORMS = {
    "script": ["python", "./train.py"],
    "module": ["python", "-uOm", "train"],
    "code": ["python", "-W", "ignore", "-Xutf8", "-c", LOOK],
    "another, older Python": ["python3.10", "-B", "train.py"],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_forked_rank_sees_what_a_cold_one_sees(warm, form):
    command, seen = [*form, "-m", "$(MASTER_PORT)", ""], []
    path = {"PATH": os.environ["PATH"]}
    for preload in ("early", ""):
        early = "os.environ['SET_AT_IMPORT'] = os.environ['OMP_NUM_THREADS']"
        launcher = warm(LOOK, early, command, 2, RANK="99", **{PRELOAD_VARIABLE: preload}, **path)
        launcher.launch(ranks_per_worker=2)
        assert [exit.code for exit in launcher.exits()] == [0, 0]
        ranks = sorted(map(json.loads, launcher.lines(2)), key=lambda r: r["variables"]["RANK"])
        assert [rank.pop("forked") for rank in ranks] == [bool(preload)] * 2
        seen.append(ranks)
    assert seen[0] == seen[1]


ENDS = """
import early, gzip, laststep, os, sys, threading, time
class Finalised:
    def __del__(self):
        os.write(1, b"finalised\\n")
finalised, packed = Finalised(), gzip.open("packed", "wt")
packed.write("flushed")
unclosed, early.unclosed = open("own", "w"), open("early's", "w")
unclosed.write("flushed"), early.unclosed.write("flushed")
threading.Thread(target=lambda: (time.sleep(0.05), print("thread"))).start()
exec(open("ending").read())
"""


def test_a_forked_rank_ends_as_a_cold_one_does(warm, tmp_path):
    early = "import atexit\ndef cycle(): pass\natexit.register(print, 'atexit')\nprint('imported')"
    launcher = warm(ENDS, early, PYTHONUNBUFFERED="")
    endings = {
        "": (0, ""),
        "sys.exit(75)": (75, ""),
        "sys.exit('in words')": (1, "in words"),
        "raise laststep.Interrupted": (75, ""),
        "1 / 0": (1, "ZeroDivisionError"),
        "raise KeyboardInterrupt": (-signal.SIGINT, "KeyboardInterrupt"),
    }
    for ending, (code, words) in endings.items():
        (tmp_path / "ending").write_text(ending)
        launcher.launch(token := f"by {ending}")
        launcher.until(lambda status, token=token: status.token == token)
        (exit,) = launcher.exits()
        assert (exit.code, words in exit.log) == (code, True)
        assert [(tmp_path / name).read_text() for name in ("own", "early's")] == ["flushed"] * 2
        if ending in ("raise laststep.Interrupted", "1 / 0"):
            assert gzip.decompress((tmp_path / "packed").read_bytes()) == b"flushed"
    launcher.order(exit_code=0)
    assert launcher.process.wait(PATIENCE) == 0
    lines = launcher.log.read_text().splitlines()
    assert [lines.count(line) for line in ("imported", "thread", "atexit")] == [1, 6, 6]
    assert lines.count("finalised") == 4  # but for the two hurried ends
    assert launcher.status.cold is None


@pytest.mark.parametrize("ending", ["", "raise laststep.Interrupted", "1 / 0"])
def test_a_log_that_an_import_has_opened_loses_no_line(warm, tmp_path, ending):
    script = f"import early, laststep\nearly.losses.write('last')\n{ending}"
    launcher = warm(script, "losses = open('losses', 'a')")
    launcher.launch()
    launcher.exits()
    assert (launcher.status.cold, (tmp_path / "losses").read_text()) == (None, "last")


def test_a_folder_on_the_path_that_appears_after_the_imports_is_searched(warm, tmp_path):
    launcher = warm("import late", PYTHONPATH=str(tmp_path / "synced"))
    launcher.until(lambda status: not status.warming)
    (tmp_path / "synced").mkdir()
    (tmp_path / "synced" / "late.py").touch()
    launcher.launch()
    assert ([exit.code for exit in launcher.exits()], launcher.status.cold) == ([0], None)


def test_ranks_are_signalled_dumped_and_killed_with_their_children_but_not_the_fork_server(warm):
    script = f"""
import signal, subprocess, sys
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
subprocess.Popen(["sleep", "600"], start_new_session=True)
def stuck_here():
    {IDLE}
stuck_here()
"""
    launcher = warm(script)
    orders = [({"launch": LAUNCH, "signal": "SIGUSR1"}, 7), ({"dump_stacks": True}, -6), ({}, -9)]
    for count, (order, code) in enumerate(orders, start=1):
        launcher.launch(str(count))
        launcher.until(lambda status: status.running)
        until(lambda n=count: sum(line[:1].isdigit() for line in launcher.lines(0)) == n)
        launcher.order(str(count), **order)
        (exit,) = launcher.exits()
        assert (exit.code, exit.ordered, "stuck_here" in exit.log) == (code, code < 0, code == -6)
        fork_server = pids(launcher.lines(1)[0])[1]
        assert fork_server in (left := sessions(launcher))
        assert set(left.values()) == {fork_server}


def test_no_process_outlives_a_killed_launcher(warm):
    launcher = warm(IDLE)
    launcher.launch()
    launcher.lines(1)
    descendants = psutil.Process(launcher.process.pid).children(recursive=True)
    launcher.process.kill()

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(descendants) >= 2
    until(lambda: all(map(has_ended, descendants)))


SLOW = "import time\nwhile not os.path.exists('go'): time.sleep(0.01)"


def test_a_launch_waits_for_the_imports_and_can_be_called_off_meanwhile(warm, tmp_path):
    launcher = warm(IDLE, SLOW)
    assert launcher.status.warming
    launcher.launch()
    launcher.until(lambda status: status.running)
    launcher.order()
    assert launcher.until(lambda status: not status.running).exits == ()
    launcher.launch("second")
    assert launcher.until(lambda status: status.running).warming
    (tmp_path / "go").touch()
    assert launcher.until(lambda status: not status.warming).cold is None
    ((rank, importer),) = map(pids, launcher.lines(1))
    assert rank != importer


def test_an_import_that_hangs_does_not_hold_up_the_next_attempt(warm):
    launcher = warm("print('cold')", SLOW)
    launcher.launch()
    launcher.until(lambda status: status.running)
    launcher.order(dump_stacks=True)
    assert "startup timeout" in launcher.until(lambda status: not status.warming).cold
    launcher.launch("second")
    assert launcher.lines(1) == ["cold"]


def test_an_idle_preforked_process_that_dies_is_replaced(warm):
    launcher = warm(IDLE)
    launcher.until(lambda status: not status.warming)
    (idle,) = (pid for pid, session in sessions(launcher).items() if pid != session)
    psutil.Process(idle).kill()
    until(lambda: not psutil.pid_exists(idle))
    launcher.launch()
    rank, importer = pids(launcher.lines(1)[0])
    assert (rank != importer, launcher.status.exits) == (True, ())


def test_ranks_survive_the_fork_server_and_later_ones_start_cold(warm):
    launcher = warm(IDLE)
    launcher.launch()
    _, fork_server = pids(launcher.lines(1)[0])
    psutil.Process(fork_server).kill()
    status = launcher.until(lambda status: status.cold)
    assert (status.running, status.exits, "signal 9" in status.cold) == (True, (), True)
    launcher.launch("second")
    rank, importer = pids(launcher.lines(2)[1])
    assert rank == importer


def test_an_import_that_asks_for_its_rank_gets_no_further(warm, tmp_path):
    mark = tmp_path / "only rank 0 writes this"
    early = f"os.environ.get('RANK', '0') == '0' and open({str(mark)!r}, 'w').close()"
    launcher = warm("pass", early=early)
    launcher.until(lambda status: "reads RANK in early" in (status.cold or ""))
    assert not mark.exists()


NATIVE_THREAD = """
import ctypes
libc = ctypes.CDLL(None)
libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.pause, None)
"""
OBSTACLES = {
    "importing early failed: ModuleNotFoundError": {"early": "import no_such_module"},
    "importing early failed: SystemExit(2)": {"early": "sys.exit(2)"},
    "exited with code 3": {"early": "os._exit(3)"},
    "reads LOCAL_RANK in early": {"early": "os.getenv('LOCAL_RANK', 0)"},
    "reads WORLD_SIZE in early": {"early": "'WORLD_SIZE' in os.environ"},
    "starts a thread (Thread-1)": {"early": "import threading; threading.Timer(600, id).start()"},
    "in compiled code": {"early": NATIVE_THREAD},
    "starts a process": {"early": "import subprocess; subprocess.Popen(['sleep', '600'])"},
    "early.py open": {"early": "file = open(__file__)"},
    "ptmx open": {"early": "device = os.open('/dev/ptmx', os.O_RDWR)"},
    "initialises JAX's devices": {"early": "import jax; jax.devices()", "JAX_PLATFORMS": "cpu"},
    "starts with env": {"command": ["env", "python", "train.py"]},
    "python -I": {"command": ["python", "-I", "train.py"]},
    "another OMP_NUM_THREADS": {"ranks": 2},
    "PerWorker": {},
}


@pytest.mark.parametrize("why", OBSTACLES)
def test_where_forking_is_unsafe_ranks_start_cold_and_the_status_says_why(warm, why):
    launcher = warm("import sys; print('early' in sys.modules)", **OBSTACLES[why])
    launcher.launch(per_worker=why == "PerWorker")
    assert [exit.code for exit in launcher.exits()] == [0]
    assert why in launcher.status.cold
    assert (launcher.status.warming, launcher.lines(1)) == (False, ["False"])
    assert psutil.Process(launcher.process.pid).children() == []


DRIVER = """
static int ready;
int cuInit(unsigned flags) { ready = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return ready ? 0 : 3; }
"""


@pytest.mark.parametrize(("call", "is_warm"), [("", True), (".cuInit(0)", False)])
def test_the_cuda_driver_may_be_loaded_but_not_initialised(warm, tmp_path, call, is_warm):
    driver, variable = tmp_path / "libcuda.so.1", "PYTORCH_NVML_BASED_CUDA_CHECK"
    build = [children.find("cc"), "-shared", "-fPIC", f"-Wl,-soname,{driver.name}", "-o", driver]
    subprocess.run([*build, "-x", "c", "-"], input=DRIVER, text=True, check=True)
    early = f"import ctypes; assert os.environ[{variable!r}]; ctypes.CDLL({str(driver)!r}){call}"
    launcher = warm(
        f"import os, sys; print('early' in sys.modules, {variable!r} in os.environ)", early
    )
    launcher.launch()
    assert [exit.code for exit in launcher.exits()] == [0]
    assert launcher.lines(1) == [f"{is_warm} False"]
    assert launcher.status.cold == (None if is_warm else "importing early initialises CUDA")


DRAW = """
import early, json, os, random, numpy, torch
from lightning.fabric.utilities import rank_zero_only
draws = [random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()]
assert (numpy.ones((300, 300)) @ numpy.ones((300, 300)))[0, 0] == 300
print(json.dumps([rank_zero_only.rank, early.PID != os.getpid(), draws]))
"""


def test_ranks_draw_differently_unless_an_import_has_seeded_them(warm):
    def draws(early, script=DRAW):
        launcher = warm(script, "import random, numpy.random, torch\n" + early, ranks=2)
        launcher.launch(ranks_per_worker=2)
        assert [exit.code for exit in launcher.exits()] == [0, 0]
        assert launcher.status.cold is None
        return sorted(map(json.loads, launcher.lines(2)))

    one, other = draws("import lightning; random.random(), numpy.random.rand(), torch.rand(1)")
    assert [one[:2], other[:2]] == [[2, True], [3, True]]
    assert all(a != b for a, b in zip(one[2], other[2], strict=True))

    seed = 2**63 + 5
    script = DRAW.replace("from lightning", "#").replace("rank_zero_only.rank", "0")
    seeded = draws(f"random.seed(1), numpy.random.seed(2), torch.manual_seed({seed})", script)
    generator = torch.Generator().manual_seed(seed)
    expected = [
        random.Random(1).random(),
        numpy.random.RandomState(2).rand(),
        torch.rand(1, dtype=torch.float64, generator=generator).item(),
    ]
    assert seeded == [[0, True, expected]] * 2


def test_a_forked_rank_connects_only_once_the_tcp_store_listens(monkeypatch):
    module = sys.modules["torch.distributed.rendezvous"]
    with socket.socket() as store:
        store.bind(("127.0.0.1", 0))
        address, pauses = store.getsockname(), []

        def pause(seconds):
            pauses.append(seconds)
            if len(pauses) == 3:
                store.listen()

        monkeypatch.setattr(rendezvous, "time", SimpleNamespace(monotonic=lambda: 0, sleep=pause))
        assert [*inspect.signature(module._create_c10d_store).parameters][:3] == [
            "hostname",
            "port",
            "rank",
        ]
        monkeypatch.setattr(module, "_create_c10d_store", lambda *_: len(pauses))
        rendezvous.avoid_connect_backoff()
        assert [module._create_c10d_store(*address, rank, 2) for rank in (0, 1)] == [0, 3]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("/a/python3.12 t.py -m x", Invocation(["/a/python3.12"], "script", "t.py", ["-m", "x"])),
        ("python -mpkg.train -u", Invocation(["python"], "-m", "pkg.train", ["-u"])),
        (
            "python -uX dev -Bc pass",
            Invocation(["python", "-u", "-X", "dev", "-B"], "-c", "pass", []),
        ),
    ],
)
def test_a_command_is_read_as_python_reads_it(command, expected):
    assert invocation.parse(command.split()) == expected


@pytest.mark.parametrize(
    "command", ["python", "python -m", "python -", "python -ui t.py", "ipython"]
)
def test_a_command_that_runs_no_program_is_not_forked(command):
    with pytest.raises(NotForkable):
        invocation.parse(command.split())
