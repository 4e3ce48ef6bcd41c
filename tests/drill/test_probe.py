"""The drill's checksum of a tensor covers all of it."""

import mmap
import zlib

import torch

from laststep._resume_check.drill_probe import _digest_tensor


def test_the_checksum_covers_the_end_of_a_tensor_of_over_two_gibibytes():
    memory = mmap.mmap(-1, 2**31 + 8, flags=mmap.MAP_PRIVATE)  # unwritten pages take no memory
    memory[-1] = 1
    tensor = torch.frombuffer(memory, dtype=torch.float32)
    assert _digest_tensor(torch, tensor) == zlib.crc32(memory)


def test_an_empty_tensor_has_a_checksum():
    assert _digest_tensor(torch, torch.empty(0)) == 0
