"""Hands out loopback ports that stay free until the test's server binds them.

A port that the kernel picks is free only for a moment: any outgoing connection, or another test
process, may get it next. So each process reserves blocks of ports that the kernel never picks.
"""

import socket
import threading
from itertools import islice

# Below both the launcher's rendezvous ports and the kernel's ephemeral ports.
PORTS = range(12_000, 20_000)
BLOCK_SIZE = 50


def free_ports(count):
    """Returns ports that neither this process nor another running one has been given."""
    with _lock:
        ports = list(islice(_unused_ports, count))
    if len(ports) < count:
        raise RuntimeError(f"All of {PORTS} is reserved or in use. Run fewer tests at once.")
    return ports


def _reserve_ports():
    """Yields the free ports of one block after another.

    A process reserves a block by keeping its first port bound, so the reservation ends with the
    process. No port is given twice, since a test may stop a server and start it again.
    """
    for first in PORTS[::BLOCK_SIZE]:
        if reservation := _bind(first):
            _reservations.append(reservation)
            for port in range(first + 1, first + BLOCK_SIZE):
                if probe := _bind(port):
                    probe.close()
                    yield port


def _bind(port):
    """Returns a socket that is bound to the port, or None if the port is in use."""
    bound = socket.socket()
    try:
        bound.bind(("127.0.0.1", port))
    except OSError:
        bound.close()
        return None
    return bound


_lock = threading.Lock()
_reservations = []
_unused_ports = _reserve_ports()
