"""A segment's sound lies in its whole recording, so a purge takes all of that or refuses."""

import json
from functools import partial

import pytest

import nra_writer
from nra_reader.errors import UsageError
from nra_writer import publish
from tests.support.archives import write_files
from tests.support.made_data import clip


def test_a_segment_is_purged_only_with_its_whole_recording(project, in_folder):
    recordings = {"private.wav": clip(1, 40_000), "public.wav": clip(2, 40_000)}
    # A search for similar samples stops at a hundred, and a recording may have many more segments.
    rows = [
        {"audio_filepath": name, "offset": number / 500, "duration": 0.1, "text": f"word {number}"}
        for name, count in (("private.wav", 450), ("public.wav", 3))
        for number in range(count)
    ]
    write_files(
        project.folder / "sources/set", recordings | {"manifest.json": "\n".join(map(json.dumps, rows)).encode()}
    )
    manifest = project.manifest("set", publish={"replace": True})
    project.publish(manifest, in_folder)
    public = nra_writer.open(in_folder.at("set.enc.nra"))[450:]

    def purge(**options):
        work = project.work / "purge"
        return publish.purge_samples("set", ["private-row2"], in_folder.target, work, dry_run=False, **options)

    before = in_folder.all_bytes()
    for options in ({}, {"in_doubt": "keep"}):
        with pytest.raises(UsageError, match=r"(?s)is a segment of a recording.*private-row3.*give --similar"):
            purge(**options)
    assert in_folder.all_bytes() == before

    purge(in_doubt="erase")
    for _ in range(2):
        data = nra_writer.open(in_folder.at("set.enc.nra"))
        assert list(data) == public
        assert data.read_file("public.wav") == recordings["public.wav"]
        assert data.info.unique_bytes < len(recordings["public.wav"]) + 1000
        project.publish(manifest, in_folder)


def test_a_recording_is_erased_even_from_under_segments_that_an_edit_has_dropped(project, in_folder):
    recordings = {"private.wav": clip(1, 40_000), "public.wav": clip(2, 40_000)}
    rows = [{"audio_filepath": name, "offset": start, "duration": 0.5} for name in recordings for start in (0, 1)]
    manifest_of_rows = "\n".join(map(json.dumps, rows)).encode()
    write_files(project.folder / "sources/set", recordings | {"manifest.json": manifest_of_rows})
    project.publish(project.manifest("set", publish={"replace": True}, drop=["private"]), in_folder)
    purge = partial(publish.purge_samples, "set", ["private-row2"], in_folder.target, project.work / "purge")
    with pytest.raises(UsageError, match=r"These samples use it too: .?private"):
        purge(dry_run=False)
    purge(dry_run=False, in_doubt="erase")
    data = nra_writer.open(in_folder.at("set.enc.nra"))
    assert data.column("__key__") == ["public", "public-row2"]
    assert data.info.block_bytes < 1.05 * len(recordings["public.wav"])
