"""Times other libraries on the same throttled storage, until a save would survive its node."""

import importlib.util
import os
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from obstore import fsspec
from obstore.store import from_url

from benchmarks.peers import storage, transfers, workload
from laststep_common.formats.shared_memory import SHARED_MEMORY


def dcp_async(tensors, url):
    """Returns a function that saves to the bucket, which DCP reaches through fsspec."""
    fsspec.register("s3")
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    return lambda: dcp.async_save(tensors, checkpoint_id=f"{url}/dcp").result()


def orbax_and_upload(tensors, url):
    """Returns a function that saves to memory with Orbax, and uploads those files.

    Orbax needs a mounted file system or Google's storage.
    """
    import orbax.checkpoint

    checkpointer, store = orbax.checkpoint.StandardCheckpointer(), from_url(url)

    def save():
        with tempfile.TemporaryDirectory(dir=SHARED_MEMORY) as folder:
            checkpointer.save(Path(folder, "orbax"), {k: v.numpy() for k, v in tensors.items()})
            checkpointer.wait_until_finished()
            for path in filter(Path.is_file, Path(folder).rglob("*")):
                store.put(str(path.relative_to(folder)), path)

    return save


def others(args):
    mib = max(args.mib // 10, 1)
    ours = transfers.typical(args.dir, args.rounds, args.workers, mib, False, False).protect
    yield f"Until {args.workers} x {mib} MiB would survive the node: laststep, s", ours, None
    # Random, since Orbax compresses. Neither's save counts before every worker's share is stored.
    count, floats = args.workers * workload.TENSORS, (mib << 20) // 4 // workload.TENSORS
    tensors = {str(number): torch.randn(floats) for number in range(count)}
    methods = {"DCP async_save": dcp_async}
    if importlib.util.find_spec("orbax"):
        methods["Orbax to memory, then uploaded"] = orbax_and_upload
    with storage.bucket(args.dir) as bucket:
        os.environ.update(bucket.environ())
        for name, method in methods.items():
            save = method(tensors, bucket.path)
            start = time.perf_counter()
            save()
            seconds = time.perf_counter() - start
            yield f"  {name}, s", seconds, None
            yield "    / laststep", seconds / ours, None
