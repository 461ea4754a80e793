"""Python runs this at the start of each process that a test starts, since QUICK_START puts it on PYTHONPATH.

Importing Prefect or PyTorch makes many objects and no garbage. Searching them for cycles again and again while
they load, and once more at exit, takes a fifth of a short process's time.
"""

import atexit
import gc
import sys


def skip_the_last_collection():
    # Triton, which PyTorch's optimizers import, prints each of its objects that is not collected as a leak.
    if "triton" not in sys.modules:
        gc.freeze()


gc.set_threshold(200_000, 20, 20)
atexit.register(skip_the_last_collection)
