"""Times other libraries on the same throttled storage, until a save would survive its node.

Neither reaches S3 without further packages. So each saves to a folder in memory, from which obstore
uploads the files. A writer that streamed them would need at least the time of that upload.
"""

import importlib.util
import os
import tempfile
import time
import warnings
from pathlib import Path

from obstore.store import from_url

from benchmarks.checkpoint import DcpAsync, Orbax, make_model
from benchmarks.peers import storage, transfers, workload
from laststep_common.formats.shared_memory import SHARED_MEMORY


def save_and_upload(method, bucket):
    """Returns the seconds until a save is in the bucket, and those of its upload alone."""
    with tempfile.TemporaryDirectory(dir=SHARED_MEMORY) as name:
        folder, store, start = Path(name), from_url(bucket.path), time.perf_counter()
        method.save(folder)
        method.wait()
        written = time.perf_counter()
        for path in filter(Path.is_file, folder.rglob("*")):
            store.put(str(path.relative_to(folder)), path)
        return time.perf_counter() - start, time.perf_counter() - written


def others(args):
    mib = max(args.mib // 10, 1)
    ours = transfers.typical(args.dir, args.rounds, args.workers, mib, False, False).protect
    yield f"Until {args.workers} x {mib} MiB would survive the node: laststep, s", ours, None
    # A save of theirs counts only once every worker's share is in the storage.
    model = make_model(args.workers * mib << 20, args.workers * workload.TENSORS)
    kinds = {"DCP async_save": DcpAsync}
    kinds |= {"Orbax": Orbax} if importlib.util.find_spec("orbax") else {}
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with storage.bucket(args.dir) as bucket:
        os.environ.update(bucket.environ())
        for name, kind in kinds.items():
            seconds, upload = save_and_upload(kind(model), bucket)
            yield f"  {name}, s", seconds, None
            yield "    of which the upload, s", upload, None
            yield f"    {name} / laststep", seconds / ours, None
