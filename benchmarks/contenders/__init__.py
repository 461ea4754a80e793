"""Each tool that is compared has a module here. It runs in the tool's own environment, and offers what it can of:

write_photos(photos, folder, shard, typed)   (path, label) pairs, `shard` to a file; `typed` marks them as images
write_lines(lines, folder)                   a text file, a row a line
write_tokens(rows, folder)                   an array of rows of token ids
token_epochs(place)                          opens, and gives a function for each shuffled epoch, as tensors of int64
by_position(folder)                          the length, and a function from positions to their photos' bytes
shuffled(place, samples)                     opens, and gives an epoch of about `samples` photos' bytes, in batches
loader(place, workers, collate)              a shuffled DataLoader whose `collate` gets (decoded image, label) pairs
clean_up()                                   after each job, however it ended
READERS                                      modules that reading would import on first use
QUICK_START                                  variables that bring its first batch sooner
"""

import math
from pathlib import Path
from typing import NamedTuple

BATCH = 32
ROW_TOKENS = 1024
# A crop has sides of this many pixels.
SIDE = 224
# Both webdataset's README and the default of `datasets` give this size.
SHUFFLE_BUFFER = 1000
# The simulated link serves paths as an S3 endpoint does. With a key and a region given, no client looks for its own.
S3_LOGIN = {"aws_access_key_id": "benchmark", "aws_secret_access_key": "benchmark"}
S3_REGION = "us-east-1"


class Cannot(Exception):
    """The tool has no way to do this job."""


class Place(NamedTuple):
    """A Place says where a written dataset is. With `server`, which serves the folder above `path`, reads go there."""

    path: Path
    photos: int
    shard: int
    server: str | None = None

    @property
    def address(self) -> str:
        return f"{self.server}/{self.path.name}" if self.server else str(self.path)

    def shards(self, pattern: str, samples: int) -> list[str]:
        """Return the addresses of the first shards, which hold about `samples` photos."""
        names = sorted(path.name for path in self.path.glob(pattern))
        return [f"{self.address}/{name}" for name in names[: self.shards_for(samples)]]

    def shards_for(self, samples: int) -> int:
        """Return the number of shards that hold about `samples` photos."""
        if samples >= self.photos:
            return math.ceil(self.photos / self.shard)
        return max(1, round(samples / self.shard))
