"""Surveys a source's files, proposes readings of them, and checks each. Nothing here reads a sample.

A *reading* is a manifest's `source` section with nothing left to detect. `propose.py` is the place to start.
The other terms are shown on this source:

    README.md
    train/cat/1.jpg    train/cat/1_mask.jpg    train/cat/1.txt
    train/cat/2.jpg    train/cat/2_mask.jpg    train/cat/2.txt
    train/dog/...

- A *family* is the files of one extension in one folder: `train/cat/*.jpg`.
- A *file set* is the files of one family that play one role: `1.jpg, 2.jpg`, and apart from them `1_mask.jpg,
  2_mask.jpg`. Most families are one file set.
- A *main* file is the one that makes a sample and gives it its key: `1.jpg`.
- A *companion* is a further file of that sample: `1_mask.jpg` or `1.txt`. A *sidecar* is a companion in the same
  folder that differs only by its extension: `1.txt`.
- A *stray* lies among the data and is no part of it: `README.md`.
- A *level* is one step of the folders' paths. Here the first level is the split, and the second is the class.
- A *join* gives samples the rows of a table, such as a `labels.csv`, whose cells name their files.
- A *candidate* is a proposed reading. A *doubt* is one sentence of evidence against it, such as "it leaves out
  labels.csv". A candidate with no doubt passes, and a build goes on by itself only if exactly one passes.
- What is *stated* comes from the user's own settings, and is never questioned.
"""
