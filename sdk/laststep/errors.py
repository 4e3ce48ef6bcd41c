"""Defines the exceptions that the library raises into a training script."""

from laststep_common.protocol.messages import INTERRUPTED_EXIT_CODE


class Interrupted(SystemExit):
    """An exception that ends the script because this attempt is over.

    The job goes on from its checkpoint in the next attempt. `job.steps()` and `job.advance()` raise
    it once the save for a preemption, a suspension or a resize is committed. `join` raises it if
    the attempt ends before all ranks have joined.

    It is a `SystemExit` with code 75, so `except Exception` does not catch it. Let it propagate. If
    the script swallows it, the job raises it again at the next step or save.

    Args:
        reason: Why the attempt has ended.

    Example:
        ```python
        try:
            for step in job.steps(10_000):
                train_one_step()
        except laststep.Interrupted as interruption:
            print(f"leaving at step {job.step}: {interruption.reason}")
            raise
        ```
    """

    def __init__(self, reason: str = "preemption") -> None:
        super().__init__(INTERRUPTED_EXIT_CODE)
        self.reason = reason
        """Why the attempt has ended, such as `preemption`, `suspend` or `resize`."""


class SaveFailed(RuntimeError):
    """An error that says that a save has failed and that this attempt cannot go on.

    Most failed saves are only logged, and training goes on. A failed final save is repeated until
    it is committed. This error is raised in three cases:

    - The final save has raised an error that no retry can fix, such as a `TypeError`.
    - A save has raised on this rank, which may have skipped a collective that other ranks wait in.
    - Outside a TrainingJob, the best checkpoint could not be written.

    Let it propagate. The attempt then fails, and the job resumes from its last checkpoint.

    Example:
        ```python
        try:
            job.finish()
        except laststep.SaveFailed as failure:
            print("the state's save() raised:", failure.__cause__)
            raise
        ```
    """


class UsageError(RuntimeError):
    """An error that says that the script uses the library in a way that cannot work.

    The message says what to change.

    Example:
        ```python
        laststep.join(model)  # raises UsageError: a model has no save() and load()
        ```
    """
