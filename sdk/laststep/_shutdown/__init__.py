"""Keeps a rank training and saving when every process of its pod gets SIGTERM at once.

The kubelet signals only the launcher, which takes that as a notice. A machine that shuts down
signals all processes. `rank` and `children` make the second case like the first, and leave any
other SIGTERM its usual effect.
"""

import os

from laststep_common.protocol.messages import SOCKET_VARIABLE


def shield_children() -> None:
    """Keeps this process's `multiprocessing` children alive at a pod's SIGTERM, in a TrainingJob.

    It is called at import, since a script may start its DataLoader workers before it joins.
    """
    if SOCKET_VARIABLE in os.environ:
        from laststep._shutdown import children  # outside a job, it need not be paid for

        children.shield()
