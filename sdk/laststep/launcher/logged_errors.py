"""Finds the error of CUDA, NCCL or gloo in the output of a rank that has ended. It does no I/O.

An exit code cannot tell these apart: NCCL's watchdog aborts the rank whose GPU has failed, and
also the ranks that have lost it. The CUDA texts are those of `cudaGetErrorString`, which PyTorch,
NCCL and Triton pass on, and the names of the driver's errors, which XLA prints.
"""

from __future__ import annotations

import re

from laststep_common.protocol.messages import MAX_FINDING_LENGTH, ErrorKind, LoggedError

_HARDWARE = (
    "uncorrectable ECC error",
    "uncorrectable NVLink error",
    "error: unknown error",  # the GPU has fallen off the bus, as a rule
    "system not yet initialized",  # the node's fabric manager is down
    "CUDA_ERROR_ECC_UNCORRECTABLE",
    "CUDA_ERROR_NVLINK_UNCORRECTABLE",
    "CUDA_ERROR_SYSTEM_NOT_READY",
)
# A failing GPU causes these too, but more often a kernel or its input does. Running out of memory
# is left out, since scripts survive it, and it ends a rank as any other exception does.
_CUDA = (
    "device-side assert triggered",
    "an illegal memory access",
    "an illegal instruction",
    "misaligned address",
    "hardware stack error",
    "invalid program counter",
    "unspecified launch failure",
    "the launch timed out",
    "busy or unavailable",
    "Invalid access of peer GPU memory",
    "CUDA_ERROR_ASSERT",
    "CUDA_ERROR_ILLEGAL_",
    "CUDA_ERROR_MISALIGNED_ADDRESS",
    "CUDA_ERROR_LAUNCH_FAILED",
    "CUDA_ERROR_CONTAINED",
)
_PEER = re.compile(
    "Watchdog caught collective operation timeout"
    "|remote process exited or there was a network error"
    "|ncclRemoteError: "
    r"|gloo/transport/.*(Connection (closed|reset) by peer|Read error|Broken pipe|Timed out)"
    "|DistNetworkError: "
)
_RANK = re.compile(r"\[rank(\d{1,7})\]")


def find(output: str) -> LoggedError | None:
    """Returns the first line of `output` with the gravest kind of error, if any has one."""
    lines = output.splitlines()
    of_cuda = [line for line in lines if "cuda" in line.lower()]
    found: list[tuple[ErrorKind, str]] = []
    found += [("hardware", line) for line in of_cuda if any(text in line for text in _HARDWARE)]
    found += [("cuda", line) for line in of_cuda if any(text in line for text in _CUDA)]
    found += [("peer", line) for line in lines if _PEER.search(line)]
    if not found:
        return None
    kind, line = found[0]
    rank = _RANK.search(line)
    return LoggedError(kind, line.strip()[:MAX_FINDING_LENGTH], int(rank[1]) if rank else None)
