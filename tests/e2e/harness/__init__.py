"""Provides the cluster for the end-to-end tests, which use it through `cluster.Cluster`.

By default its control plane is real and its nodes are process nodes: stand-ins for a kubelet that
run containers as sandboxed processes. These differ from real nodes in that:

- every image is this Python environment and this checkout, read-only at their usual paths;
- pods share the loopback network, so ports must differ, and there are no Services and no DNS;
- users, capabilities, resource limits, probes and hooks are ignored, and no token is mounted;
- ConfigMap and Secret volumes never change, and a Memory emptyDir is an ordinary folder;
- containers share /dev/shm only where they mount a volume there;
- a crash loop backs off for one second, as with the kubelet's least `maxContainerRestartPeriod`.
"""
