"""Models a rank's `Rescuer` and `Partners`, around the production `RescueState`."""

import dataclasses

from laststep._runtime.rescue_state import EXIT_PATIENCE_SECONDS, Boundary, Record
from laststep_common.formats.naming import checkpoint_name
from laststep_common.protocol import codec
from laststep_common.protocol.messages import SaveResult
from tests.simulation.kernel import Channel, sleep
from tests.simulation.scenario import shard

RECORD_SECONDS = 0.02
"""The longest that a record takes to reach the partner, unless a fault holds it up."""
COPY_SECONDS = 0.02
POLL_SECONDS = 0.1


class Rescuer:
    """Keeps one rank's boundaries, sends its records, and writes shares when it is ordered to.

    A share has its rank and step from the record, and its weights from the writer's own copy.
    """

    def __init__(self, world, trainer):
        self._world, self._trainer, self._state = world, trainer, trainer.rank.rescue
        self._count = world.scenario.ranks_per_worker
        self.inbox = Channel(trainer, RECORD_SECONDS, self._receive)
        self._unsent = []

    async def keep_boundary(self, blank):
        trainer, state = self._trainer, self._state
        if trainer.world_size == self._count:
            state.give_up("no other node has a worker of the job")
            return
        state.take_oldest()
        record = Record(blank.save.step, b"%d" % trainer.number, (codec.encode(blank),))
        boundary = Boundary(record, trainer.weights, [record.share, *state.wanted_shares])
        with trainer.at("boundary"):
            await sleep(trainer.latency(COPY_SECONDS))
        state.keep(boundary)
        state.is_linked = True
        self._world.publish("kept", trainer, record.step)
        trainer.link.send_status()
        self._unsent.append(record)
        if len(self._unsent) == 1:
            self._send()

    def _send(self):
        """Sends the waiting records, as soon as the network lets them through."""
        trainer = self._trainer
        number = (trainer.number + self._count) % trainer.world_size
        partner = next(each for each in trainer.group.ranks if each.number == number)
        if trainer.host.cuts or partner.host.cuts:
            trainer.after(POLL_SECONDS, self._send)
            return
        for record in self._unsent:
            partner.rescuer.inbox.send((trainer, record))
        self._unsent = []

    def _receive(self, batch):
        for sender, record in batch:
            if sender.host.kubelet.alive:  # what is on its way is lost with the sender's node
                self._state.receive(sender.number // self._count, record)
        self._trainer.link.send_status()

    async def wait_before_exit(self, has_device_error):
        state, link, kernel = self._state, self._trainer.link, self._world.kernel
        if not state.begin_exit(has_device_error=has_device_error):
            return
        link.send_status()
        deadline = kernel.now + EXIT_PATIENCE_SECONDS
        while link.peer and not state.has_begun and kernel.now < deadline:
            await sleep(POLL_SECONDS)
        while link.peer and state.is_under_way:
            await sleep(POLL_SECONDS)

    def write_if_ordered(self):
        if orders := self._state.begin_write():
            self._trainer.spawn(self._write(orders))

    async def _write(self, orders):
        trainer, is_written = self._trainer, True
        own, local_rank = divmod(trainer.number, self._count)
        for worker in orders.workers:
            found = self._state.find(None if worker == own else worker, orders.step)
            number = worker * self._count + local_rank
            is_written = is_written and bool(found) and await self._write_share(number, *found)
        self._state.end_write(is_written=is_written)
        trainer.link.send_status()

    async def _write_share(self, number, record, boundary):
        trainer = self._trainer
        blank = dataclasses.replace(codec.decode(SaveResult, record.parts[0]), staged=True)
        name = checkpoint_name(trainer.token, blank.save)
        self._world.publish("rescuing", trainer, blank.save, name)
        data = shard(int(record.share), record.step, boundary.copies)
        return await trainer.saver.write_rescued(number, name, blank, data)
