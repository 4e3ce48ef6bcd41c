"""Decides which tests `make test` leaves to `make test-all`, and how workers share the tests.

An entry in these tables is a folder or a file under tests/, or `FILE::FUNCTION` for one test with
all its parameters. A test that no entry covers runs in `make test`, unless it is marked slow.
"""

from pathlib import PurePosixPath

# These wait out production timers, start many servers or whole jobs, or make many resumes.
SLOW = (
    "chart/test_etcd.py",
    "chart/test_install.py",
    "docs/test_install_commands.py",
    "drill/test_drill.py",
    "e2e",
    "frameworks/test_exact_resume.py::test_torchrun_resumes_exactly",
    "frameworks/test_lightning.py",
    "frameworks/test_lightning_data.py",
    "frameworks/test_torchrun.py",
    "frameworks/test_transformers_data.py",
    "operator/controller/test_process.py",
    "operator/controller/test_api_restore.py",
    "pytorch/test_changing_state.py",
    "pytorch/test_ddp.py",
    "pytorch/test_edits.py",
    "pytorch/test_loader_habits.py",
    "sdk/test_stragglers.py",
    "stacks",
    "storage/test_bucket_runs.py",
    "storage/test_fsdp.py",
    "storage/test_history.py",
    "store/test_etcd_faults.py",
    "upgrade",
)

# The exceptions to SLOW: the main paths through a cluster.
NOT_SLOW = (
    "e2e/test_basics.py",
    "e2e/test_failures.py::test_exit_codes_are_free_ordinary_or_fatal",
    "e2e/test_handover.py::test_a_drained_pod_trains_on_and_a_withdrawn_notice_costs_one_save",
    "e2e/test_lifecycle.py::test_suspend_saves_and_frees_the_pods_and_resume_goes_on",
    "e2e/test_lost_workers.py::test_a_node_that_dies_silently_is_noticed_through_its_lease",
    "e2e/test_notices.py::test_sigterm_on_one_pod_saves_the_whole_job_without_the_operator",
    "e2e/test_object_storage.py",
)

# One worker runs each of these folders whole, so that its servers start only once. Everywhere
# else, one worker runs a whole file.
GROUPS = ("e2e", "operator")

# These start first and in this order, so that a run ends on short files with every worker busy.
LONGEST_FIRST = ("e2e", "upgrade", "frameworks", "docs", "drill", "operator", "pytorch", "storage")


def is_slow(test):
    """Returns whether the tables leave a test, given as `FILE::FUNCTION`, to `make test-all`."""
    return bool(_find(SLOW, test)) and not _find(NOT_SLOW, test)


def group_of(test):
    """Returns the folder or the file whose tests run in the same worker as this one."""
    return _find(GROUPS, test) or test.partition("::")[0]


def start_order(test):
    """Returns a key that sorts the tests into the order in which they start."""
    entry = _find(LONGEST_FIRST, test)
    return LONGEST_FIRST.index(entry) if entry else len(LONGEST_FIRST)


def _find(table, test):
    """Returns the first entry that names the test, its file or a folder above it, or None."""
    file = PurePosixPath(test.partition("::")[0])
    return next((entry for entry in table if entry == test or file.is_relative_to(entry)), None)
