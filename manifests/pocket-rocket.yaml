# yaml-language-server: $schema=manifest.schema.json
# Terabytes. Run `nra-pipeline build pocket-rocket --dry-run` first, and see docs/scale.md.
name: pocket-rocket
description: About 23 million images gathered from several datasets, each as 8-bit JPEG, PNG or WebP in RGB or grey.
license: CC BY 4.0
credit: MirukuZhang/Pocket-Rocket-1.0-Mid-Training-23M, and the datasets that it was gathered from.

source:
  # Every tar in the repo, whatever its folder and its members' names.
  path: hf://datasets/MirukuZhang/Pocket-Rocket-1.0-Mid-Training-23M/**/*.tar
  # Fields are named after the members' extensions, and keep those names when an image is converted.
  # If no sample has two images, this gives them all one name:
  # rename: {jpg: image, jpeg: image, png: image, webp: image, gif: image, bmp: image, tif: image, tiff: image}

normalize:
  images:
    # An image in one of these formats and modes keeps its bytes. Any other becomes a PNG, which loses nothing more
    # than the mode must: alpha is laid on white, 16 bits become 8, and an animation keeps its first frame.
    format: png
    keep_formats: [jpeg, webp]
    modes: [RGB, L]
    # To shrink large images, which encodes them again:
    # max_side: 1024

# Equal images are stored once either way. To drop the later samples too:
# archive:
#   drop_duplicates: media

expect:
  min_samples: 20000000

schedule:
  cron: "0 4 1 * *"
  # It stays off until you turn it on.
  active: false
