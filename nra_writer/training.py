"""The same module as `nra_reader.training`."""

import sys
from typing import TYPE_CHECKING

from nra_reader import training

if TYPE_CHECKING:
    from nra_reader.training import *  # noqa: F403

# Importing this name gives the reader's module itself, whose names are loaded only on first use.
sys.modules[__name__] = training
