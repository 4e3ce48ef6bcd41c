"""Lists the checkers, which observe the simulation through their `on_` methods and never act."""

from tests.simulation.checkers.attempts import DoNoHarm, InterruptionsAreFree, Progress
from tests.simulation.checkers.checkpoints import (
    CommittedMeansWhole,
    OneCheckpointInEachPlace,
    OneStep,
    OnlyTheCurrentAttemptWrites,
    SameResult,
    TalliedOnce,
)
from tests.simulation.checkers.copies import (
    LastCopyIsKept,
    MemoryIsBounded,
    NewestSaveIsResumed,
    ProtectedMeansSafe,
    StaleAttemptCopiesNothing,
)
from tests.simulation.checkers.frequent import FrequentSavesAreSilent, NodeLossCostsFewSteps
from tests.simulation.checkers.losses import LostStepsAreCounted, NothingHeldIsLost
from tests.simulation.checkers.rescues import (
    NoRescueAfterDeviceError,
    OneFaultLosesNoStep,
    RescueEnds,
    RescueIsOfOneBoundary,
)
from tests.simulation.checkers.rounds import HandoverLosesNoStep, NoticeLosesNoStep, OrderlyRounds
from tests.simulation.checkers.spares import (
    FrozenWorkersAreFound,
    GoesOnWithThePodsItHas,
    NoFalseAlarm,
    SparesAreReplaced,
)

CHECKERS = (
    OneStep,
    CommittedMeansWhole,
    OneCheckpointInEachPlace,
    NoticeLosesNoStep,
    HandoverLosesNoStep,
    SameResult,
    OnlyTheCurrentAttemptWrites,
    DoNoHarm,
    InterruptionsAreFree,
    NothingHeldIsLost,
    ProtectedMeansSafe,
    LastCopyIsKept,
    NewestSaveIsResumed,
    StaleAttemptCopiesNothing,
    MemoryIsBounded,
    NodeLossCostsFewSteps,
    FrequentSavesAreSilent,
    LostStepsAreCounted,
    TalliedOnce,
    OrderlyRounds,
    GoesOnWithThePodsItHas,
    SparesAreReplaced,
    NoFalseAlarm,
    FrozenWorkersAreFound,
    RescueIsOfOneBoundary,
    OneFaultLosesNoStep,
    NoRescueAfterDeviceError,
    RescueEnds,
    Progress,
)
