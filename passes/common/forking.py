"""Whether a pass may put other cores to work. It forks, since Python and LLVM each let in one thread at a time."""

import sys
import threading
from multiprocessing import current_process

from ocannlc.formats.targets.host import WORKER_NAME, usable_cores


def cores_to_fork_for() -> int:
    """1 if forking is not safe, as when another thread may hold a lock."""
    is_alone = sum(thread.name != WORKER_NAME for thread in threading.enumerate()) == 1
    return usable_cores() if sys.platform == "linux" and is_alone and not current_process().daemon else 1
