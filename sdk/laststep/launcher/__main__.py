"""Runs the launcher, as `python -I PATH/laststep/launcher -- COMMAND...`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    library = Path(__file__).absolute().parents[2]
    sys.path[0] = str(library)

    from laststep.launcher.supervisor import main

    sys.exit(main(sys.argv[1:], library))
