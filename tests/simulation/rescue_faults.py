"""Defines the faults that only jobs with rescues get, and chooses the faults of such a job."""

from laststep_common.protocol.messages import LoggedError
from tests.simulation.faults import fault
from tests.simulation.kernel import sleep
from tests.simulation.probe_faults import ALL_FAULTS

RESCUE_FAULTS = {}
ECC_ERROR = LoggedError("hardware", "CUDA error: uncorrectable ECC error encountered")

SINGLE_LOSSES = ("rank_kill", "launcher_kill", "node_kill", "zombie", "hang", "script_error")
SINGLE_LOSSES += ("network_cut", "worker_freeze", "trainer_freeze")
"""The faults that take one worker, and after which a rescue loses no step."""
CAUSES = (*SINGLE_LOSSES, "two_node_kill", "device_error", "device_abort")
"""The faults that may start a rescue."""
DISTURBANCES = ("operator_kill", "operator_freeze", "store_outage", "store_restore", "partition")
DISTURBANCES += ("sidecar_kill", "sidecar_pause", "rank_pause", "rank_kill", "node_kill", "freeze")
DISTURBANCES += ("notice", "resize", "suspension", "memory_shortage", "device_error")
"""The faults that are most often aimed at a rescue."""


def choose_kinds(random, allowed, drawn):
    """Returns a fault that starts a rescue, and then any that disturb it. `drawn` are of all."""
    causes, others = ([n for n in names if n in allowed] for names in (CAUSES, DISTURBANCES))
    if not causes:
        return drawn
    disturbance = [random.choice(others)] if others else []
    return [random.choice(causes), *random.choice([[], [], disturbance, disturbance, drawn[:3]])]


@fault(into=RESCUE_FAULTS)
async def script_error(world, pod, _seconds):
    """Makes a rank raise at the end of the part of a step that it is in."""
    if pod.launcher.trainers:
        world.random.choice(pod.launcher.trainers).raises = True


@fault(into=RESCUE_FAULTS)
async def device_error(world, pod, _seconds):
    """Does the same with an error of the rank's GPU."""
    if pod.launcher.trainers:
        trainer = world.random.choice(pod.launcher.trainers)
        if not trainer.has_crashed:
            trainer.raises, trainer.logged_error = True, ECC_ERROR


@fault(0.1, 8, into=RESCUE_FAULTS)
async def device_abort(world, pod, seconds):
    """Has NCCL abort a rank for an error of its GPU. Its exit shows only after its core dump."""
    if not pod.launcher.trainers:
        return
    trainer, launcher = world.random.choice(pod.launcher.trainers), pod.launcher
    world.publish("rank_killed", trainer)
    trainer.logged_error, trainer.paused_until = ECC_ERROR, world.kernel.now + seconds + 1
    trainer.group.break_up()
    await sleep(seconds)
    launcher.after(0, lambda: launcher.reap(trainer, -6))


EVERY_FAULT = ALL_FAULTS | RESCUE_FAULTS
