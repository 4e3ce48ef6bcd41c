"""Tests that the ports handed to tests collide with no others."""

import subprocess
import sys
from pathlib import Path

from laststep.launcher.supervisor import RENDEZVOUS_PORTS
from tests.support.ports import BLOCK_SIZE, PORTS, free_ports


def test_no_port_is_given_twice_even_to_another_process():
    ours = free_ports(BLOCK_SIZE) + free_ports(BLOCK_SIZE)
    script = f"from tests.support.ports import free_ports; print(*free_ports({BLOCK_SIZE}))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2])

    assert len({*ours, *map(int, printed.split())}) == 3 * BLOCK_SIZE


def test_the_launcher_picks_none_of_these_ports():
    assert set(PORTS).isdisjoint(RENDEZVOUS_PORTS)
