"""Bounds on what a source or an archive may ask of this process. docs/security.md lists them for users."""

MiB = 1 << 20
GiB = 1 << 30

# The stock client has these two limits as well.
MAX_STOCK_MANIFEST_BYTES = 1 * GiB
MAX_BLOCK_BYTES = 512 * MiB

MAX_INDEX_PAGE_BYTES = 256 * MiB
MAX_YAML_BYTES = 1 * MiB
MAX_CATALOGUE_BYTES = 64 * MiB
MAX_NESTING = 64
MAX_PIXELS = 250_000_000
MAX_MEMBER_BYTES = 2 * GiB
MAX_NAME_BYTES = 4096
MAX_FIELDS = 4096
# The Hub allows this many files in one folder.
MAX_VOLUMES = 10_000
MAX_LAYERS = 1000
MAX_CONTAINER_MEMBERS = 20_000_000
# How many times its own size a zip or a tar may unpack to, when it is read as a folder. Deflate can reach 1,032, and
# real data seldom reaches 50.
MAX_UNPACKING_RATIO = 250
