"""Only the user's own files count as the script, wherever the library lies."""

import ast

import laststep
import laststep_common
from laststep._loop.frames import is_script_file


def test_no_package_of_the_library_counts_as_the_script():
    files = [laststep.__file__, laststep_common.__file__, ast.__file__, __file__]
    assert [is_script_file(each) for each in files] == [False, False, False, True]
