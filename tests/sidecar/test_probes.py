"""Tests the failure detector on real sockets, and the choice of the pods that it probes."""

import collections
import contextlib
import signal
import subprocess
import sys
import time

import pytest

from laststep_sidecar.probes.detector import INTERVAL_SECONDS, MAX_UNANSWERED, PORT
from laststep_sidecar.probes.targets import probed_by
from laststep_sidecar.worker.step_rate import StepRate
from laststep_store.schema.records import Peer, Peers
from tests.support.network import Network
from tests.support.prober import Prober

AMPLE_ROUNDS = MAX_UNANSWERED + 2

# Runs one round for each line of input, which names the listed and the unreachable nodes. In a
# round that begins with "+", it waits before and after until packets have been to node 1 and back.
STEPPED = """
import socket, sys
from laststep_sidecar.probes.detector import PORT, FailureDetector
from laststep_store.schema.records import Peer, Peers
from tests.support.network import Network

def await_link(line):
    if line.startswith("+"):
        with socket.socket() as stream:
            stream.connect_ex((Network.address(1), PORT))

detector = FailureDetector("0")
for line in sys.stdin:
    await_link(line)
    listed, _, unreachable = line.strip("+\\n").partition("/")
    pods = (Peer(n, int(n), n, Network.address(int(n)), 1, "") for n in listed)
    silent = detector.probe(Peers(tuple(pods), tuple(unreachable)))
    await_link(line)
    print("".join(silent), flush=True)
"""


@pytest.mark.parametrize("sizes", [[1], [1, 1], [2, 2], [1] * 4, [1] * 200, [8, 1, 3, 8, 2, 1]])
def test_each_pod_is_probed_from_up_to_three_other_nodes(sizes):
    places = [(node, index) for node, size in enumerate(sizes) for index in range(size)]
    peers = Peers(tuple(Peer(f"{n}-{i}", 0, f"node-{n}", "", 0, "") for n, i in places))
    witnesses = collections.defaultdict(list)
    for peer in peers.pods:
        for target in probed_by(peers, peer.uid):
            witnesses[target].append(peer.node)
    for peer in peers.pods:
        nodes = witnesses[peer]
        assert len(nodes) == len(set(nodes) - {peer.node}) == min(3, len(sizes) - 1)
    assert probed_by(peers, "unlisted") == []


def test_a_stall_is_reported_sooner_while_a_member_is_silent_but_not_within_a_long_step():
    quick, slow = StepRate(), StepRate()
    for step in range(3):
        quick.observe(step, 20 - (2 - step) * 0.1)
        slow.observe(step, step * 10)
    assert (quick.stalled(22), quick.stalled(22, is_member_silent=True)) == (False, True)
    assert not slow.stalled(29, is_member_silent=True)


@pytest.fixture
def network():
    with Network(2) as network:
        yield network


@pytest.fixture
def rounds(network):
    """Yields a function that runs rounds of probes on node 0, and returns the result of each."""
    command = network.command(0, sys.executable, "-c", STEPPED)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:

        def run(count, peers="01"):
            print(*[peers] * count, sep="\n", file=process.stdin, flush=True)
            return [process.stdout.readline().strip() for _ in range(count)]

        yield run


def test_a_cut_is_an_alarm_only_after_enough_probes_in_a_row(network, rounds):
    rounds(3, "+01")
    for _ in range(3):
        network.cut(1)
        assert not any(rounds(MAX_UNANSWERED - 1))
        network.restore(1)
        assert not any(rounds(3, "+01"))
    network.cut(1)
    assert rounds(MAX_UNANSWERED + 1) == [""] * MAX_UNANSWERED + ["1"]
    network.restore(1)
    assert rounds(3, "+01")[-1] == ""


def test_a_pod_that_has_never_answered_is_not_missed(network, rounds):
    network.cut(1)
    assert not any(rounds(AMPLE_ROUNDS))


def test_a_silent_pod_is_probed_for_as_long_as_the_operator_names_it(network, rounds):
    rounds(3, "+01")
    network.cut(1)
    assert rounds(AMPLE_ROUNDS)[-1] == "1"
    assert rounds(2, "0/1") == ["1", "1"]
    assert rounds(1, "0") == [""]


def test_probing_stops_if_something_accepts_the_connection_as_a_proxy_does(network, rounds):
    listen = f"import socket; s = socket.create_server(('', {PORT})); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(network.command(1, sys.executable, "-c", listen), **pipes) as proxy:
        proxy.stdout.readline()
        rounds(3, "+01")
        network.cut(1)
        assert not any(rounds(AMPLE_ROUNDS))
        proxy.kill()


@pytest.mark.slow
def test_only_a_lasting_cut_raises_an_alarm_among_running_detectors(network):
    with Prober(network, 0, 2) as watcher, Prober(network, 1, 2) as peer:
        for each in watcher, peer:
            each.await_rounds(3)

        with paused(peer):
            watcher.await_rounds(AMPLE_ROUNDS)
        # Both sleep through a long fault, of which they must not count the time.
        with paused(peer), paused(watcher):
            network.cut(1)
            time.sleep(AMPLE_ROUNDS * INTERVAL_SECONDS)
            network.restore(1)
        watcher.await_rounds(AMPLE_ROUNDS)
        assert peer.alarms == []
        peer.process.kill()
        watcher.await_rounds(AMPLE_ROUNDS)
        assert watcher.alarms == []

        cut_at = time.monotonic()
        network.cut(1)
        time.sleep(1)
        network.restore(1)
        # A busy host can make the fault last longer than intended.
        was_brief = time.monotonic() - cut_at < (MAX_UNANSWERED - 1) * INTERVAL_SECONDS
        watcher.await_rounds(AMPLE_ROUNDS)
        assert not (was_brief and watcher.alarms)

        network.cut(1)
        watcher.until(lambda: watcher.silent == {1})
        network.restore(1)
        watcher.until(lambda: not watcher.silent)


@contextlib.contextmanager
def paused(prober):
    prober.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        prober.process.send_signal(signal.SIGCONT)
