"""Drops the packets to and from a node's addresses, which are all on the loopback device.

This works only in a process that `in_own_network` has started, so the machine's own loopback device
is never changed.
"""

import os
import subprocess
from pathlib import Path

from tests.support import children

_VARIABLE = "LASTSTEP_E2E_OWN_NETWORK"
_SET_UP = f"""
ip link set lo up
tc qdisc add dev lo root handle 1: htb
tc class add dev lo classid 1:1 htb rate 1gbit quantum 1500
tc qdisc add dev lo parent 1:1 blackhole
{_VARIABLE}=$(readlink /proc/self/ns/net) exec "$@"
"""


def in_own_network(*command):
    """Returns a command line that runs `command` in a new network namespace."""
    return ["unshare", "--map-root-user", "--net", "sh", "-ec", _SET_UP, "sh", *command]


def has_own_network():
    """Returns whether this process is in the network namespace that `in_own_network` has made."""
    return os.environ.get(_VARIABLE) == str(Path("/proc/self/ns/net").readlink())


def cut(address):
    """Drops every packet to or from the /16 network of a node's address."""
    for end in "src", "dst":
        _filter("add", address, f"protocol ip u32 match ip {end} {address}/16 flowid 1:1")


def restore(address):
    _filter("delete", address)


def _filter(verb, address, rule=""):
    assert has_own_network(), "use in_own_network"
    arguments = f"filter {verb} dev lo parent 1: priority {address.packed[1]} {rule}"
    subprocess.run([children.find("tc"), *arguments.split()], check=True)
