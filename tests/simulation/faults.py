"""Defines the faults of the simulation. `injector` decides which are injected, and when."""

from laststep_operator.plan.objects import Notice
from laststep_sidecar.storage.shards import RECORD
from laststep_store.schema.records import LEASE_SECONDS
from tests.simulation.kernel import sleep
from tests.simulation.scenario import GRACE_SECONDS, JOB, TYPO, shard_name

FAULTS = {}
"""Each fault by name: a coroutine that lasts until the fault has healed, and its durations."""


def fault(*durations, into=FAULTS):
    """Registers the decorated coroutine as a fault that lasts about one of `durations` seconds."""

    def register(inject):
        into[inject.__name__] = inject, durations or (0,)
        return inject

    return register


def applies(world, name, pod):
    """Returns whether the named fault can be injected into the pod just now."""
    if name in ("rank_kill", "rank_pause", "hang", "failed_save"):
        return pod.launcher.trainers and not pod.node.frozen
    if name == "refused_edit":
        return world.api.job.status.accepted_spec and _image(world) != TYPO
    if name == "damage":
        return _sound_checkpoints(world)
    if name == "changed_byte":
        return _copies_in_memory(world)
    if name in ("sidecar_kill", "sidecar_away"):
        return pod.sidecar.alive and not pod.node.frozen
    if name in ("operator_kill", "operator_freeze"):
        return world.controller.alive and not world.controller.host.frozen
    return not (pod.node.frozen and name in ("launcher_kill", "freeze", "zombie", "shutdown"))


def _sound_checkpoints(world):
    return [each for each in world.facts.checkpoints.values() if each.usable and each.checksummed]


@fault()
async def rank_kill(world, pod, _seconds):
    trainer = world.random.choice(pod.launcher.trainers)
    world.publish("rank_killed", trainer)
    pod.launcher.reap(trainer, -9)


@fault()
async def hang(world, pod, _seconds):
    world.random.choice(pod.launcher.trainers).hangs = True


@fault()
async def launcher_kill(_world, pod, _seconds):
    pod.end_container(137)


@fault(0.2, 2, 20)
async def sidecar_kill(_world, pod, seconds):
    pod.sidecar.kill()
    await sleep(seconds)
    pod.node.kubelet.after(0, pod.start_sidecar)


@fault(20, 45)
async def sidecar_away(world, pod, seconds):
    """A sidecar stays down for many intervals between saves, as in a crash loop."""
    await sidecar_kill(world, pod, seconds)


@fault(0.5, 3, 12)
async def rank_pause(world, pod, seconds):
    """Stops all threads of a rank for a while, as when one holds the interpreter's lock."""
    trainer = world.random.choice(pod.launcher.trainers)
    trainer.paused_until = max(trainer.paused_until, world.kernel.now + seconds)
    world.publish("rank_paused", trainer, seconds)
    await sleep(seconds)


@fault(0.5, 3, 12)
async def sidecar_pause(world, pod, seconds):
    pod.sidecar.paused_until = max(pod.sidecar.paused_until, world.kernel.now + seconds)
    await sleep(seconds)


@fault()
async def node_kill(_world, pod, _seconds):
    pod.lose_node()


@fault(0.5, 5, 15)
async def operator_kill(world, _pod, seconds):
    world.controller.alive = False
    await sleep(seconds)
    world.elect()


@fault(15)
async def operator_freeze(world, _pod, seconds):
    """Another replica takes over, and the first wakes in the middle of its pass."""
    old = world.controller
    old.host.frozen = old.deposed = True
    await sleep(seconds)
    world.elect()
    await sleep(world.random.random() * 3)
    old.host.thaw()


@fault(2, 10)
async def delay(world, pod, seconds):
    host = world.controller.host if world.random.random() < 0.3 else pod.node
    host.slow_until = world.kernel.now + seconds
    await sleep(seconds)


@fault(1, 5, 20)
async def partition(world, pod, seconds):
    """Cuts one node, or the operator, off from the store."""
    await cut_off(
        world, world.controller.host if world.random.random() < 0.2 else pod.node, seconds
    )


@fault(5, 25)
async def isolation(world, pod, seconds):
    """A node loses the whole control plane. It keeps its peers and its volume, and trains on."""
    pod.node.fall_silent()
    await cut_off(world, pod.node, seconds)
    pod.node.speak_again()


async def cut_off(world, host, seconds):
    """Keeps a host from reaching the store."""
    host.partitions += 1
    world.etcd.rewire()
    await sleep(seconds)
    host.partitions -= 1
    world.etcd.rewire()


@fault(0.3, 3, 15)
async def store_outage(world, _pod, seconds):
    world.etcd.go_down()
    await sleep(seconds)
    world.etcd.come_up()


@fault(1, 6)
async def uncertain_writes(world, _pod, seconds):
    """Callers see errors for writes that land, at once or seconds later."""
    world.etcd.flaky_until = world.kernel.now + seconds
    await sleep(seconds)


@fault(0.3, 3)
async def store_wipe(world, _pod, seconds):
    await _replace_store(world, world.etcd.backups[0], seconds)


@fault(0.3, 3)
async def store_restore(world, _pod, seconds):
    recent = world.random.choice([2, 1000])
    await _replace_store(world, world.random.choice(world.etcd.backups[-recent:]), seconds)


async def _replace_store(world, backup, seconds):
    world.etcd.go_down()
    world.etcd.restore(backup, LEASE_SECONDS)
    await sleep(seconds)
    world.etcd.come_up()


@fault(1, 10)
async def freeze(_world, pod, seconds):
    pod.node.frozen = True
    pod.node.fall_silent()
    await sleep(seconds)
    pod.node.thaw()
    pod.node.speak_again()


@fault(60)
async def zombie(world, pod, seconds):
    """A node freezes, and thaws once a later attempt is under way without it."""
    node, end = pod.node, world.kernel.now + seconds
    node.frozen = True
    node.fall_silent()
    before = world.facts.current
    while world.kernel.now < end and world.facts.current is before:
        await sleep(0.5)
    await sleep(world.random.random() ** 2 * 5)
    node.thaw()
    await sleep(world.random.random() * 3)
    node.speak_again()


def _give_notice(world, pod, source, seconds, kind="taint"):
    if world.random.random() < 0.5:
        notice = Notice(source, deadline=world.kernel.time() + seconds, kind=kind)
    else:
        notice = Notice(source, lead_seconds=seconds, kind=kind)
    pod.node.set_notices(lambda notices: [*notices, notice])
    world.publish("noticed", pod, seconds)
    return notice


def _withdraw(pod, notice):
    pod.node.set_notices(lambda notices: [each for each in notices if each is not notice])


@fault(0.5, 3, 15, 30)
async def notice(world, pod, seconds):
    _give_notice(world, pod, "taint spot", seconds)
    await sleep(seconds)
    pod.lose_node()


@fault(3, 15, 30)
async def repeated_notice(world, pod, seconds):
    """Gives a taint, then a second notice with an earlier deadline, and then drains the node."""
    _give_notice(world, pod, "taint spot", 2 * seconds)
    await sleep(world.random.random())
    _give_notice(world, pod, "annotation", seconds, kind="annotation")
    await sleep(seconds / 10)
    pod.delete()
    await sleep(seconds * 0.9)
    pod.lose_node()


@fault(3, 15, 30)
async def notice_on_all_nodes(world, _pod, seconds):
    pods = [pod for pod in world.api.pods if pod.running]
    for pod in pods:
        _give_notice(world, pod, "taint spot", seconds)
    await sleep(seconds)
    for pod in pods:
        pod.lose_node()


@fault(10, 20, 30)
async def late_replacement(world, pod, seconds):
    """Gives a notice whose replacement comes shortly before the deadline, or after it."""
    world.api.full_until = world.kernel.now + seconds * world.random.uniform(0.3, 1.5)
    await notice(world, pod, seconds)


@fault()
async def sigterm(world, pod, _seconds):
    """Sends a pod SIGTERM without the API server knowing, as when a machine is shut down."""
    world.publish("noticed", pod, GRACE_SECONDS)
    pod.terminate(GRACE_SECONDS)


@fault(5, 20, 30)
async def shutdown(world, pod, seconds):
    """SIGTERM reaches all of a pod's processes at once, and then its machine is switched off."""
    world.publish("noticed", pod, seconds)
    pod.signal_all()
    await sleep(seconds)
    pod.lose_node()


@fault(0.2, 0.6, 3)
async def withdrawn_notice(world, pod, seconds):
    given = _give_notice(world, pod, "taint autoscaler", 120)
    await sleep(seconds)
    _withdraw(pod, given)
    world.publish("withdrawn", pod)


@fault(0.5, 5, 15)
async def hint(_world, pod, seconds):
    cordon = Notice("cordon", hint=True)
    pod.node.set_notices(lambda notices: [*notices, cordon])
    await sleep(seconds)
    _withdraw(pod, cordon)


@fault()
async def eviction(world, pod, _seconds):
    world.publish("noticed", pod, GRACE_SECONDS)
    pod.delete()


@fault()
async def forced_deletion(_world, pod, _seconds):
    pod.delete(grace_seconds=0)


@fault(0.5, 3, 10)
async def suspension(world, _pod, seconds):
    world.change_spec(suspend=True)
    await sleep(seconds)
    world.change_spec(suspend=False)


@fault()
async def template_change(world, _pod, _seconds):
    world.change_spec(image=f"toy:{len(world.facts.faults)}")


@fault(2, 10)
async def refused_edit(world, _pod, seconds):
    """An edit has a typo, and is taken back later."""
    image = _image(world)
    world.change_spec(image=TYPO)
    await sleep(seconds)
    if _image(world) == TYPO:
        world.change_spec(image=image)


def _image(world):
    return world.api.job.spec.template["spec"]["containers"][0]["image"]


@fault()
async def resize(world, _pod, _seconds):
    others = [workers for workers in (1, 2, 3) if workers != world.api.job.spec.workers]
    world.change_spec(workers=world.random.choice(others))


@fault()
async def command(world, _pod, _seconds):
    given = {world.random.choice(["save", "restart"]): str(world.kernel.now)}
    world.api.amend("job", JOB.name, commands={**world.api.job.commands, **given})


@fault()
async def failed_save(world, pod, _seconds):
    world.random.choice(pod.launcher.trainers).saver.fails_once = True


@fault(0.3, 3)
async def storage_errors(world, _pod, seconds):
    """Some of the sidecars' file operations fail."""
    world.volume.failing_until = world.kernel.now + seconds
    await sleep(seconds)


@fault(2, 8, 15, 30)
async def storage_refuses(world, _pod, seconds):
    """The volume or the bucket refuses every write and deletion, and can still be read."""
    world.volume.refusing_until = max(world.volume.refusing_until, world.kernel.now + seconds)
    await sleep(seconds)


@fault(5, 25)
async def slow_storage(world, _pod, seconds):
    world.volume.slow_until = max(world.volume.slow_until, world.kernel.now + seconds)
    await sleep(seconds)


@fault(2, 5, 5, 10, 10, 20, 30, 70)
async def bucket_outage(world, _pod, seconds):
    """Makes the bucket unreachable, at the longest for more than the timeout of a save."""
    world.volume.away_until = max(world.volume.away_until, world.kernel.now + seconds)
    await sleep(seconds)


@fault()
async def damage(world, pod, _seconds):
    """The newest checkpoint rots, and a lost node makes the job need it."""
    newest = max(_sound_checkpoints(world), key=lambda checkpoint: checkpoint.age)
    name, files = newest.name, world.volume.folders[newest.name]
    file = shard_name(world.random.randrange(newest.world_size))
    how = world.random.choice(["flipped", "truncated", "missing", "manifest"])
    if how == "missing":
        del files[file]
    elif how == "manifest":
        for copy in [each for each in files if each.startswith("laststep.manifest.")]:
            files[copy] = files[copy][:-9]
    else:
        files[file] = files[file][:-1] + b"x" if how == "flipped" else b""
    world.publish("damaged", name, how)
    pod.lose_node()


def _copies_in_memory(world):
    return [
        (pod, held.shard)
        for pod in world.api.pods
        if pod.running and pod.sidecar.alive
        for key, held in pod.sidecar.core.worker.holdings.shards.items()
        if RECORD in pod.memory.folders.get(key.folder, ())
    ]


@fault()
async def changed_byte(world, pod, _seconds):
    """Changes a byte in a pod's copy of a recent shard, and often loses a node as well."""
    copies = sorted(_copies_in_memory(world), key=lambda copy: copy[1].age)
    holder, shard = world.random.choice(copies[-3:])
    files = holder.memory.folders[shard.key.folder]
    file = shard_name(world.random.choice(shard.key.ranks))
    files[file] = files[file][:-1] + b"x"
    world.publish("copy_changed", holder, shard.key.name)
    if pod is not holder and world.random.random() < 0.7:
        pod.lose_node()


@fault()
async def node_and_holder_kill(world, pod, _seconds):
    """Loses a node together with the pods that hold a copy of its shards."""
    others = (each for each in world.api.pods if each.running and each is not pod)
    for other in others:
        held = other.sidecar.core.worker.holdings.shards.values()
        if any(each.shard.writer == pod.uid for each in held):
            other.lose_node()
    pod.lose_node()


@fault()
async def two_node_kill(world, pod, _seconds):
    """Loses a node together with any other one."""
    if others := [each for each in world.api.pods if each.running and each is not pod]:
        world.random.choice(others).lose_node()
    pod.lose_node()


@fault(2, 10, 30)
async def memory_shortage(world, pod, seconds):
    """The script takes more memory for a while, which leaves the tier room for a shard or none."""
    script, end = world.scenario, world.kernel.now + seconds
    pod.memory.budget = world.random.choice([0, script.shard_bytes])
    while world.kernel.now < end:
        pod.launcher.after(0, pod.launcher.measure_memory)
        await sleep(1)
    pod.memory.budget = script.memory_shards * script.shard_bytes
    pod.launcher.after(0, pod.launcher.measure_memory)


@fault(1, 5, 20)
async def firewall(_world, pod, seconds):
    """Drops the packets between one sidecar and the others."""
    pod.node.firewalls += 1
    await sleep(seconds)
    pod.node.firewalls -= 1
