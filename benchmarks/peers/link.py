"""Limits the rate at which each pod sends, as a node's network card does."""

import ctypes
import os
import subprocess

MAX_PODS = 16
_CLONE_NEWNET = 0x40000000


def address(pod):
    """Returns the loopback address on which the pod with this serial number listens."""
    return f"127.1.0.{pod % MAX_PODS + 1}"


def enter(gigabits):
    """Moves this process into a new network namespace, in which each `address` has that rate.

    It needs root, and a process that has started no thread and no child yet.
    """
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        code = ctypes.get_errno()
        raise OSError(code, f"cannot create a network namespace: {os.strerror(code)}")
    lines = ["qdisc add dev lo root handle 1: htb"]
    for pod in range(MAX_PODS):
        name, rate = f"1:{pod + 1}", f"rate {gigabits}gbit burst 2m cburst 2m quantum 200000"
        lines += [
            f"class add dev lo classid {name} htb {rate}",
            f"filter add dev lo protocol ip u32 match ip src {address(pod)} flowid {name}",
        ]
    subprocess.run(["ip", "link", "set", "lo", "up", "txqueuelen", "1000"], check=True)
    subprocess.run(["tc", "-batch", "-"], input="\n".join(lines), text=True, check=True)
