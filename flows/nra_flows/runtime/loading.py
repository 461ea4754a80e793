"""A faster way to import Prefect."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_loading() -> Iterator[None]:
    """Pause the garbage collector for the block, and exempt the objects that exist by its end from later collections.

    Importing Prefect makes many objects and no garbage. Not searching them saves a fifth of the time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
