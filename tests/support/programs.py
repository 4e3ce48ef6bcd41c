"""Installs the real programs that the tests run into DIRECTORY/bin, without needing root.

All come from conda-forge but promtool, which it lacks.

python -m tests.support.programs DIRECTORY
"""

import asyncio
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Prefix -> (packages, the programs of theirs that go on PATH).
PREFIXES = {
    "cluster": (
        [
            "kubernetes-server 1.34.*",
            "kubernetes-client 1.34.*",
            "kubernetes-helm 4.*",
            "etcd",
            "prometheus",
            "bubblewrap",
            "actionlint",
            "coredns",
        ],
        [
            "kube-apiserver",
            "kube-controller-manager",
            "kube-scheduler",
            "kubectl",
            "helm",
            "etcd",
            "etcdctl",
            "prometheus",
            "bwrap",
            "actionlint",
            # For the cluster of emulated nodes.
            "kubelet",
            "kube-proxy",
            "coredns",
        ],
    ),
    # The oldest Kubernetes that the chart names.
    "oldest-cluster": (["kubernetes-server 1.29.*"], ["kube-apiserver-oldest"]),
    "s3": (["minio-server"], ["minio"]),
    # The oldest Python that the library supports.
    "python3.10": (["python 3.10.*"], ["python3.10"]),
}


def install(prefix, packages):
    """Installs conda-forge packages into `prefix`, and then exits this process."""
    import rattler

    async def solve_and_install():
        records = await rattler.solve(
            ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, show_progress=sys.stderr.isatty())

    asyncio.run(solve_and_install())
    # py-rattler can crash while the interpreter shuts down, which would hide a good result.
    os._exit(0)


def install_promtool(directory):
    """Unpacks promtool from the Debian or Ubuntu package, without needing root."""
    target = directory / "bin" / "promtool"
    if target.exists() or shutil.which("promtool"):
        return
    if not shutil.which("apt-get"):
        print("The tests of metrics and alerts need promtool: put it on PATH", file=sys.stderr)
        return
    print("Unpacking promtool from apt", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "partial").mkdir()
        own = ["-qq", "-o", f"Dir::State::Lists={scratch}", "-o", f"Dir::Cache={scratch}"]
        # Its own source may be fine even if another fails.
        subprocess.run(["apt-get", *own, "update"], cwd=scratch)
        names = subprocess.check_output(["apt-cache", *own, "pkgnames", "prom"], text=True).split()
        package = "promtool" if "promtool" in names else "prometheus"  # split off in 2.45
        subprocess.run(["apt-get", *own, "download", package], cwd=scratch, check=True)
        [archive] = Path(scratch).glob("*.deb")
        subprocess.run(["dpkg-deb", "--extract", archive, "files"], cwd=scratch, check=True)
        shutil.move(Path(scratch, "files/usr/bin/promtool"), target)


def main(directory):
    (directory / "bin").mkdir(parents=True, exist_ok=True)
    install_promtool(directory)
    for name, (packages, programs) in PREFIXES.items():
        print(f"Installing from conda-forge: {', '.join(packages)}", flush=True)
        child = multiprocessing.get_context("spawn").Process(
            target=install, args=(directory / name, packages)
        )
        child.start()
        child.join()
        if child.exitcode != 0:
            sys.exit(f"Could not install into {directory / name}: exit status {child.exitcode}")
        for program in programs:
            link = directory / "bin" / program
            link.unlink(missing_ok=True)
            link.symlink_to(Path("..", name, "bin", program.removesuffix("-oldest")))
            if not link.exists():
                sys.exit(f"None of the packages in {directory / name} has the program {program}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
