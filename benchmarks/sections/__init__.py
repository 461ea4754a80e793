"""Each section is a function that takes a Bench and fills its tables. docs/benchmarks.md gives their methods."""

from benchmarks.sections import changes, edits, flow, loading, packing, reading, sizes, steps, tokens, weights, writing

SECTIONS = {
    "photos": packing.photos,
    "checks": packing.checks,
    "lines": packing.lines,
    "rows": packing.short_rows,
    "tokens": tokens.rows_of_tokens,
    "tokenizing": tokens.tokenizing,
    "write": writing.from_python,
    "weights": weights.pack_and_extract,
    "verify": weights.verify,
    "flow": flow.against_pack,
    "steps": steps.tiny_shards,
    "tenfold": packing.tenfold,
    "changes": changes.one_photo,
    "edits": edits.costs,
    "sizes": sizes.archives,
    "reading": reading.shuffled,
    "loader": loading.decoded_images,
}
