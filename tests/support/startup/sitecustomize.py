"""Python runs this at the start of each process that a test starts, since QUICK_START puts it on PYTHONPATH.

Importing Prefect or PyTorch makes many objects and no garbage. Searching them for cycles again and again while
they load, and once more at exit, takes a fifth of a short process's time.
"""

import atexit
import gc

gc.set_threshold(200_000, 20, 20)
atexit.register(gc.freeze)
