"""Simulates the API server, nodes and pods. Every pod gets a new node, sooner or later."""

import itertools
from dataclasses import replace

from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan import objects as views
from tests.simulation.kernel import Host, Process
from tests.simulation.launcher import Launcher
from tests.simulation.pod_folders import Memory
from tests.simulation.scenario import GRACE_SECONDS, JOB
from tests.simulation.sidecar import SidecarProcess
from tests.simulation.volume import Volume

HEARTBEAT_SECONDS = 10.0
NOT_READY_SECONDS = 50.0


class Api:
    """The simulated API server, which stores the plan's views as its objects."""

    def __init__(self, world):
        self._world = world
        self.objects = {"job": {}, "pod": {}, "node": {}}
        """Each object's resource version and view, by kind and name. A deleted view is `None`."""
        self.watchers = []
        self.pods = []
        self.full_until = 0.0
        self._versions = itertools.count(1)
        spec = world.scenario.spec()
        self.put("job", JOB.name, views.JobView(JOB, "job-uid", 1, spec, TrainingJobStatus()))

    @property
    def job(self):
        return self.objects["job"][JOB.name][1]

    def put(self, kind, name, view):
        entry = self.objects[kind][name] = next(self._versions), view
        for watcher in self.watchers:
            watcher(kind, name, entry)

    def amend(self, kind, key, **changes):
        if view := self.objects[kind][key][1]:
            self.put(kind, key, replace(view, **changes))

    def change_spec(self, spec):
        self.amend("job", JOB.name, spec=spec, generation=self.job.generation + 1)

    def write_status(self, version, status):
        if self.objects["job"][JOB.name][0] != version:
            return False
        before = self.job.status
        self.amend("job", JOB.name, status=status)
        self._world.publish("status", before, status)
        return True

    def create_pod(self, action, revision):
        """Creates a pod unless one has that name, and returns the pod's UID, which is its key."""
        for uid, (_, view) in self.objects["pod"].items():
            if view and view.name == action.name:
                return uid
        pod = Pod(self._world, len(self.pods) + 1, action.worker)
        self.pods.append(pod)
        created = float(int(self._world.kernel.time()))
        view = views.Pod(action.name, pod.uid, self.job.uid, action.worker, revision, created)
        self.put("pod", pod.uid, replace(view, excluded_nodes=action.excluded_nodes))
        self._world.publish("pod_created", pod, action.worker)
        return pod.uid

    def pod(self, uid):
        return next(pod for pod in self.pods if pod.uid == uid)


class Node(Host):
    """A simulated machine, whose kubelet can lose its connection to the API server."""

    def __init__(self, world, name):
        super().__init__(world.kernel)
        self._api, self.name = world.api, name
        self.kubelet = Process(self, f"{name}/kubelet")
        self.firewalls = 0
        """How many faults are keeping the node's sidecar from its peers."""
        self.cuts = 0
        """How many faults are keeping its ranks from theirs as well."""
        self._silences, self._silent_since, self._held = 0, 0.0, []
        self._phase = world.random.random() * HEARTBEAT_SECONDS

    @property
    def heartbeat(self):
        last = self._silent_since if self._silences else self.kernel.time()
        return last - (last - self._phase) % HEARTBEAT_SECONDS

    def reaches(self, other):
        """Returns whether the other node's kernel answers a packet from this node's sidecar."""
        is_dropped = self.firewalls or other.firewalls or self.cuts or other.cuts
        return not (is_dropped or other.frozen) and other.kubelet.alive

    def fall_silent(self):
        """Cuts the connection between the kubelet and the API server."""
        self._silences += 1
        if self._silences == 1:
            since = self._silent_since = self.kernel.time()

            def give_up():
                if self._silences and self._silent_since == since:
                    self._api.amend("node", self.name, ready=False)

            self.kernel.after(NOT_READY_SECONDS, give_up)

    def speak_again(self):
        """Undoes one `fall_silent`. After the last, it delivers the calls that were held."""
        self._silences -= 1
        if not self._silences:
            self._api.amend("node", self.name, ready=True)
            held, self._held = self._held, []
            for action in held:
                self.sync(action)

    def sync(self, action):
        """Runs `action` as a call between the kubelet and the API server, once they can talk."""
        self.kubelet.after(
            self.kubelet.latency(0.3),
            lambda: self._held.append(action) if self._silences else action(),
        )

    def set_notices(self, change):
        if view := self._api.objects["node"][self.name][1]:
            self._api.amend("node", self.name, notices=tuple(change(view.notices)))


class Pod:
    """A simulated worker pod, with its launcher and its sidecar."""

    def __init__(self, world, serial, worker):
        self._world, self._api = world, world.api
        self.uid, self.worker = f"pod-{serial}", worker
        self.ip = f"10.0.{serial // 256}.{serial % 256}"
        self.node = Node(world, f"node-{serial}")
        self.links = []
        self.disk = Volume(world.kernel)
        self.memory = Memory(
            world.kernel, world.scenario.memory_shards * world.scenario.shard_bytes
        )
        self.ports = itertools.count(30_000)
        self.sidecar = self.launcher = None
        self.deleting = self.over = self.shutting_down = False
        self.termination_log, self._exit_code = "", None
        zone = f"zone-{serial % 2}"
        self._api.put("node", self.node.name, views.Node(self.node.name, zone=zone))
        wait = max(self._api.full_until - world.kernel.now, 0)
        if serial > world.scenario.workers + world.scenario.spares:
            wait = max(wait, world.scenario.node_seconds)
        world.kernel.after(wait, lambda: self.node.sync(self._start))

    def __repr__(self):
        return self.uid

    @property
    def running(self):
        return self.launcher is not None and self.launcher.alive

    def _start(self):
        if not self.over:
            self._api.amend("pod", self.uid, node=self.node.name, ip=self.ip)
            self.start_sidecar()
            self.launcher = Launcher(self._world, self)

    def start_sidecar(self):
        if not (self.over or self.shutting_down) and self._exit_code is None:
            self.sidecar = SidecarProcess(self._world, self)

    def delete(self, grace_seconds=None):
        if grace_seconds == 0 or self.launcher is None or self._finished:
            self.over = self.over or self.launcher is None
            self._api.put("pod", self.uid, None)
        elif not self.deleting:
            deadline = self._world.kernel.time() + (grace_seconds or GRACE_SECONDS)
            notice = views.Notice("pod deletion", deadline=deadline, kind="eviction")
            self._api.amend("pod", self.uid, deleting=True, notices=(notice,))
        if not self.deleting:
            self.deleting = True
            self._world.publish("pod_deleted", self)
            grace = 2 if grace_seconds == 0 else grace_seconds or GRACE_SECONDS
            self.node.sync(lambda: self.terminate(grace))

    @property
    def _finished(self):
        view = self._api.objects["pod"][self.uid][1]
        return view is None or view.finished

    def terminate(self, grace_seconds):
        if self.running:
            self.launcher.on_sigterm()
        if self.launcher:
            self.node.kubelet.after(grace_seconds, self._end_grace)

    def signal_all(self):
        """Sends SIGTERM to every process at once. No container is started again after that.

        The sidecar stays while its launcher does, and so do the ranks that are past the gate.
        """
        self.shutting_down = True
        self.launcher.on_sigterm()
        self.sidecar.on_sigterm()
        for trainer in self.launcher.trainers:
            if not trainer.has_begun:
                self.launcher.reap(trainer, -15)

    def _end_grace(self):
        if self.running:
            self._world.publish("taken_away", self)
            self.end_container(137)
        self.sidecar.kill()

    def end_container(self, code):
        """Ends the trainer container with an exit code. The kubelet then stops the sidecar."""
        self.launcher.die()
        self._exit_code = code
        self._world.publish("container_ended", self, code)
        self.node.kubelet.after(self.launcher.latency(1.0), self._stop_sidecar)

    def _stop_sidecar(self):
        self._report(finished=False)
        if self.sidecar.alive:
            self.sidecar.on_sigterm()
            self.node.kubelet.after(GRACE_SECONDS, self._end_grace)
        else:
            self.on_sidecar_exit()

    def on_sidecar_exit(self):
        """Ends the pod, with all that its memory and disk hold, if its trainer has ended too."""
        if self._exit_code is not None and not self.over:
            self._world.publish("pod_ending", self)
            self.over = True
            self._report(finished=True)

    def _report(self, finished):
        def report():
            code, done = self._exit_code, finished or self._finished
            reason = "Error" if code else "Completed"
            ended = views.Termination(self.deleting, code, reason, self.termination_log)
            self._api.amend("pod", self.uid, termination=ended, finished=done)
            if done and self.deleting:
                self._api.put("pod", self.uid, None)

        self.node.sync(report)

    def lose_node(self):
        """Kills the pod's machine. The cloud may delete its Node soon, or never."""
        node, random = self.node, self._world.random
        if not node.kubelet.alive:
            return
        self._world.publish("taken_away", self)
        self.over, node.kubelet.alive = True, False
        node.fall_silent()
        if self.launcher:
            self.sidecar.kill()
            self.launcher.die(noticed=random.random() < 0.6)
        if random.random() < 0.7 or not self.launcher:
            removal = random.uniform(0.5, 12)
            node.kernel.after(removal, lambda: self._api.put("node", node.name, None))
            node.kernel.after(removal * 3, lambda: self._api.put("pod", self.uid, None))
