"""How much of a padded batch is padding, with and without `bucket_by`: python -m benchmarks.padding ARCHIVE"""

import argparse

import nra_reader
from nra_reader.training import Collate, Loader

EPOCHS = 5


def padding(address: str, field: str, batch_size: int, bucket_by: str | None) -> float:
    """Return the share of the batches' length in `field` that is padding, over several epochs."""
    data = nra_reader.open(address, fields=[field], decode=True)
    loader = Loader(data, batch_size, bucket_by=bucket_by, collate_fn=Collate(pad=field))
    real = 0
    padded = 0
    for _ in range(EPOCHS):
        for batch in loader:
            lengths = batch[f"{field}_lengths"]
            real += int(lengths.sum())
            padded += len(lengths) * batch[field].shape[1]
    return 1 - real / padded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive")
    parser.add_argument("--field", default="audio", help="a field of clips or tokens")
    options = parser.parse_args()
    for size in (8, 32):
        plain = padding(options.archive, options.field, size, bucket_by=None)
        bucketed = padding(options.archive, options.field, size, bucket_by=options.field)
        print(f"batches of {size}: {plain:.1%} padding when shuffled, {bucketed:.1%} with bucket_by")


if __name__ == "__main__":
    main()
