"""Pairs each rule of the protocol with a change to the source that breaks it."""

from tests.simulation.rules import attempts, copies, ranks, rounds, sidecars

MUTATIONS = [*ranks.MUTATIONS, *rounds.MUTATIONS, *sidecars.MUTATIONS, *attempts.MUTATIONS]
MUTATIONS += copies.MUTATIONS
