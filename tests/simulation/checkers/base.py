"""Defines the base class of the checkers, and the exception that they raise."""

from tests.simulation.scenario import JOB, SILENCES


class Violation(Exception):
    """Raised by a checker when a simulated run breaks one of the product's guarantees."""

    def __init__(self, checker, message):
        super().__init__(checker, message)
        self.checker, self.message = checker, message

    def __str__(self):
        return f"{self.checker}: {self.message}"


class Checker:
    """Checks one guarantee. The world calls its method `on_NAME` for each event `NAME`."""

    def __init__(self, world):
        self.world, self.facts, self.scenario = world, world.facts, world.scenario

    @property
    def now(self):
        """The simulated time in seconds."""
        return self.world.kernel.now

    def fail(self, message):
        """Ends the run with a `Violation` in this checker's name."""
        raise Violation(type(self).__name__, message)

    def is_silence(self, fault):
        """Returns whether the named fault may make a live pod look lost."""
        return fault in SILENCES or (fault == "firewall" and self.scenario.probes)

    def in_store(self, name):
        """Returns the value that the simulated etcd holds for one of the job's keys, or None."""
        return self.world.etcd.values.get(JOB.prefix + name)
