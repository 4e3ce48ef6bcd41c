"""Defines the faults that only jobs with probes get, so that other jobs' seeds do not move."""

from laststep_store.schema import keys
from tests.simulation.faults import FAULTS, cut_off, fault, notice
from tests.simulation.kernel import sleep

PROBE_FAULTS = {}
QUIET_SECONDS = 1.0
"""The least time between two brief network faults, which would otherwise make a long one."""


@fault(0.3, 1, into=PROBE_FAULTS)
async def network_blip(world, pod, seconds):
    """Drops the packets between a node and its peers, for less time than the probes allow."""
    if world.kernel.now > world.network_whole_since + QUIET_SECONDS:
        await _unplug(world, pod.node, seconds)


@fault(3, 12, 30, into=PROBE_FAULTS)
async def network_cut(world, pod, seconds):
    """Cuts a node off from its peers, and mostly from the control plane too. It keeps running."""
    before = world.facts.current
    if world.random.random() < 0.7:
        pod.node.fall_silent()
        world.kernel.after(seconds, pod.node.speak_again)
        world.kernel.spawn(cut_off(world, pod.node, seconds))
    await _unplug(world, pod.node, seconds)
    if world.facts.current is not before and pod.running and pod.launcher.trainers:
        world.publish("checked", "nodes that came back after the job had gone on without them")


async def _unplug(world, node, seconds):
    world.network_whole_since = max(world.network_whole_since, world.kernel.now + seconds)
    node.cuts += 1
    await sleep(seconds)
    node.cuts -= 1
    for group in world.groups.values():
        group.wake_all()


@fault(10, 70, into=PROBE_FAULTS)
async def worker_freeze(world, pod, seconds):
    """Stops all processes of a pod, whose kernel and kubelet go on answering."""
    await _stop(world, [pod.sidecar, pod.launcher, *pod.launcher.trainers], seconds)


@fault(10, 70, into=PROBE_FAULTS)
async def trainer_freeze(world, pod, seconds):
    """Stops the processes of a pod's trainer container, but not its sidecar."""
    await _stop(world, [pod.launcher, *pod.launcher.trainers], seconds)


async def _stop(world, processes, seconds):
    for process in processes:
        process.paused_until = max(process.paused_until, world.kernel.now + seconds)
    await sleep(seconds)


@fault(30, into=PROBE_FAULTS)
async def notice_in_restart(world, pod, seconds):
    """Gives one member a notice, and another one when the attempt has ended because of it."""
    run, end = world.facts.current, world.kernel.now + seconds
    world.kernel.spawn(notice(world, pod, seconds))
    while world.kernel.now < end and world.facts.current is run and not _has_ended(world):
        await sleep(0.05)
    members = map(world.api.pod, run.attempt.members if run else ())
    if world.kernel.now < end and (others := [m for m in members if m.running and m is not pod]):
        await notice(world, world.random.choice(others), seconds)


def _has_ended(world):
    attempt = world.facts.records[keys.ATTEMPT]
    return attempt is None or attempt.stage == "ended"


ALL_FAULTS = FAULTS | PROBE_FAULTS
