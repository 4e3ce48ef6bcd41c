"""What is garbled or too large is refused, and the job goes on."""

import contextlib
import json
import socket

import pytest

from laststep_common.protocol import codec, messages
from laststep_store.schema import keys
from tests.sidecar.rig import PATIENCE, Raised

SAVE = {"ordinal": 0, "step": 1, "reason": "manual"}
BAD_LINES = [
    b"\xff\xfe not json\n",
    b"[]\n",
    b"[" * 100_000 + b"\n",
    b"x" * (messages.MAX_MESSAGE_BYTES + 2),
]
BAD_STATUSES = [
    {"step": "many"},
    {"step": -1},
    {"step": 2**64},
    {"activity": "x" * 1000},
    {"metrics": {"loss": float("inf")}},
    {"metrics": {str(number): 1 for number in range(33)}},
    {"not_finite_metrics": {"loss": "many"}},
    {"not_finite_metrics": {str(number): "nan" for number in range(33)}},
    {"results": [{"save": SAVE, "not_finite": "x" * 5000}]},
    {"stop": {"step": 1, "reason": "x" * 5000}},
    {"results": [{"save": SAVE, "stop": {"step": 1, "reason": "x" * 5000}}]},
    {"results": [{"save": SAVE | {"reason": 7}}]},
    {"edits": [{"item": "x", "message": ""}] * 17},
    {"edits": [{"item": "x" * 200, "message": ""}]},
    {"differences": [{"item": "x", "message": "x" * 600, "step": 1}]},
    {"differences": [{"item": "x", "message": "", "step": -1}]},
    {"series": [{"checkpoint": "x"}] * 4},
    {"series": [{"checkpoint": "x", "rates": [float("nan")]}]},
    {"series": [{"checkpoint": "x", "steps": [{"step": 1}] * 2}]},
    {"series": [{"checkpoint": "x", "steps": [{"step": 1, "digests": {"x" * 100: 0}}]}]},
    *(
        {"results": [{"save": SAVE, "files": [{"name": name, "size": 1, "checksum": "crc32:0"}]}]}
        for name in ("../other", "/absolute")
    ),
]


def say(pod, *lines):
    """Returns what the sidecar said before it hung up."""
    heard = b""
    with socket.socket(socket.AF_UNIX) as peer, contextlib.suppress(ConnectionError):
        peer.settimeout(PATIENCE)
        peer.connect(str(pod.socket))
        peer.sendall(b"".join(lines))
        while data := peer.recv(1 << 16):
            heard += data
    return heard


def test_a_bad_socket_message_ends_its_connection_and_nothing_else(rig):
    rig.start()
    pod = rig.pods[0]
    as_rank = codec.encode(messages.Hello(messages.VERSION, 0, rig.attempt.token, returning=True))
    as_launcher = codec.encode(messages.Hello(messages.VERSION))
    for line in BAD_LINES:
        assert say(pod, line) == b""
        say(pod, as_rank, line)
        say(pod, as_launcher, line)
    for status in BAD_STATUSES:
        say(pod, as_rank, codec.encode(status))
    assert rig.all("loop(2)") == [[0, 1]] * 2
    assert rig.commits == [(2, "final")]
    assert rig.report(0).attached


def test_another_version_of_the_protocol_is_told_so(rig):
    rig.launch(workers=1)
    answer = json.loads(say(rig.pods[0], codec.encode(messages.Hello(99))))
    assert "protocol 99" in answer["refusal"]


def test_a_rank_that_the_worker_does_not_have_is_told_what_to_set(rig):
    rig.launch()
    with pytest.raises(Raised, match=r"RANK is 1.*ranksPerWorker"):
        rig.spawn(1, rig.pods[0]).do("join()")


def test_a_garbled_record_harms_nothing_else(rig):
    rig.start()
    transaction = rig.records.transaction()
    for name in (
        keys.SAVE_METRICS,
        keys.WATCHDOG_STATE,
        keys.REQUESTS + "x",
        keys.COMMITS + "x",
        "unheard-of",
    ):
        transaction.put(name, b"\xff{")
    rig.commit(transaction)
    rig.all("loop(2)")
    assert (rig.commits, rig.tallied()) == ([(2, "final")], {"final": 1})
