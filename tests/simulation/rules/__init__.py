"""Pairs each rule of the protocol with a change to the source that breaks it."""

from tests.simulation.rules import (
    attempts,
    copies,
    frequent,
    ranks,
    rescues,
    rounds,
    sidecars,
    spares,
)

MUTATIONS = [*ranks.MUTATIONS, *rounds.MUTATIONS, *sidecars.MUTATIONS, *attempts.MUTATIONS]
MUTATIONS += [*copies.MUTATIONS, *frequent.MUTATIONS, *spares.MUTATIONS, *rescues.MUTATIONS]
