"""This program saves the pairs that a peer finds in a list of image paths or of texts. It imports nothing of ours."""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np


def with_imagededup(paths: list[str]) -> dict[str, list]:
    """Return the pairs whose perceptual hashes differ by at most 10 bits, which is the default, and by at most 4.

    NumPy compares the hashes, because imagededup's own search is slow.
    """
    from imagededup.methods import PHash

    method = PHash(verbose=False)
    hashes = np.array([int(method.encode_image(image_file=path), 16) for path in paths], np.uint64)
    pairs: dict[str, list] = {"imagededup, 10 bits": [], "imagededup, 4 bits": []}
    for one in range(1, len(hashes)):
        distances = np.bitwise_count(hashes[:one] ^ hashes[one])
        for other in np.flatnonzero(distances <= 10).tolist():
            pairs["imagededup, 10 bits"].append((other, one))
            if distances[other] <= 4:
                pairs["imagededup, 4 bits"].append((other, one))
    return pairs


def with_datasketch(texts: list[str]) -> dict[str, list]:
    """Return the pairs that MinHash finds with lower-case three-word shingles, 128 permutations and threshold 0.5."""
    from datasketch import MinHash, MinHashLSH

    def shingles(text: str) -> list[bytes]:
        words = re.findall(r"\w+", text.lower())
        return [" ".join(words[start : start + 3]).encode() for start in range(len(words) - 2)]

    index = MinHashLSH(threshold=0.5, num_perm=128)
    pairs = []
    for number, sketch in enumerate(MinHash.generator(map(shingles, texts), num_perm=128)):
        pairs += [(other, number) for other in index.query(sketch)]
        index.insert(number, sketch)
    return {"datasketch": pairs}


if __name__ == "__main__":
    kind, inputs, output = sys.argv[1:]
    started = time.process_time()
    search = with_imagededup if kind == "image" else with_datasketch
    found = search(json.loads(Path(inputs).read_bytes()))
    Path(output).write_text(json.dumps({"cpu_seconds": time.process_time() - started, "pairs": found}))
