"""A process that ends just after a request to a bucket keeps its exit code."""

import subprocess
import sys

SCRIPT = """
import asyncio, obstore.store
import laststep_sidecar.storage.backends.bucket

async def main():
    await obstore.put_async(obstore.store.MemoryStore(), "name", b"")

asyncio.run(main())
"""


def test_obstores_threads_do_not_crash_the_interpreters_shutdown():
    # A crash needs a thread to be slow at the wrong moment, so one run would often miss it.
    codes = [subprocess.run([sys.executable, "-c", SCRIPT]).returncode for _ in range(5)]
    assert codes == [0] * 5
