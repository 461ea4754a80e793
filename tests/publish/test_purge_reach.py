"""The copies that a purge reaches besides the archives: the work folder, old object versions and the Hub's storage."""

import json

import pytest

from benchmarks.seaweedfs import make_buckets
from nra_writer import publish
from nra_writer.pipeline.state.places import locked
from tests.publish.test_purge import KEY, SECRET, notes, purge, released
from tests.support.archives import write_files
from tests.support.bucket_place import BucketPlace
from tests.support.commands import run
from tests.support.publishing import REPO
from tests.support.s3 import refusal

PLAIN_WITH_REPORT = {"archive": {"encrypt": False}, "quality": {"report": "publish"}}


def test_reports_and_unfinished_work_are_removed(project, in_folder):
    project.publish(notes(project), in_folder)
    ours = ["notes.enc.report.html", "notes-first5.report.html", "notes/parts/a", "release-set/notes.enc/downloads/a"]
    theirs = ["notes-2.report.html", "other/parts/a"]
    write_files(project.work, dict.fromkeys([*ours, *theirs], SECRET.encode()))
    assert len(purge(project, in_folder, dry_run=True).work_files) == len(ours)
    assert purge(project, in_folder).remaining == []
    assert [path for path in [*ours, *theirs] if (project.work / path).exists()] == theirs


def test_a_copy_that_remains_is_named_and_fails_the_command_and_the_audit(project, in_folder):
    project.publish(notes(project), in_folder)
    write_files(project.work, {"notes/parts/a": SECRET.encode()})
    command = ("purge", "notes", "--key", KEY, "--to", in_folder.address, "--work", project.work, "--yes", "--json")
    with locked(project.work / "notes"):
        (remaining,) = json.loads(run(*command, status=1).stdout)["remaining"]
    assert str(project.work / "notes") in remaining
    assert "could not reach every copy" in publish.audit(in_folder.target).problems[0]
    run(*command)
    assert publish.audit(in_folder.target).ok


@pytest.fixture
def versioned(bucket):
    make_buckets(bucket.client, ["versioned"])
    bucket.client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    return BucketPlace(bucket.another("versioned"))


def every_object_version(bucket):
    pages = bucket.client.get_paginator("list_object_versions").paginate(Bucket=bucket.name, Prefix=bucket.prefix)
    for version in (version for page in pages for version in page.get("Versions", [])):
        found = bucket.client.get_object(Bucket=bucket.name, Key=version["Key"], VersionId=version["VersionId"])
        yield version, found["Body"].read()


@pytest.mark.slow
def test_old_object_versions_are_deleted(project, versioned):
    versioned.write({"mine.txt": b"first"})
    versioned.write({"mine.txt": b"second"})
    project.publish(notes(project, **PLAIN_WITH_REPORT), versioned)
    assert "notes.nra as it is now" in purge(project, versioned, dry_run=True).old_copies
    assert purge(project, versioned).remaining == []
    left = list(every_object_version(versioned.bucket))
    assert [version["Key"] for version, content in left if b"ada-lovelace" in content] == []
    assert [one["Key"] for one, _ in left if "/notes" in one["Key"] and not one["IsLatest"]] == []
    assert {b"first", b"second"} <= {content for _, content in left}
    assert publish.audit(versioned.target, "full").ok


@pytest.mark.slow
@pytest.mark.parametrize("refused", ["versions", "versionId"])
def test_object_versions_that_may_not_be_listed_or_deleted_remain(project, versioned, s3_proxy, refused):
    project.publish(notes(project), versioned)
    s3_proxy.on_request = lambda request: refusal(403, "AccessDenied") if refused in request.query else None
    assert "s3:" in purge(project, versioned).remaining[0]
    s3_proxy.on_request = lambda request: None
    assert purge(project, versioned).remaining == []


def stored_for(repo):
    return {file.sha256 for commit in repo.commits.values() for file in commit.files.values() if file.lfs} - repo.erased


@pytest.mark.slow
def test_superseded_files_leave_the_hubs_storage(project, on_hub):
    project.publish(project.manifest("other"), on_hub)
    others = stored_for(on_hub.repo)
    project.source("other", edition=1)
    project.publish(project.manifest("other"), on_hub)
    released(project, on_hub)
    assert purge(project, on_hub).remaining == []
    live = {file.sha256 for ref in ("main", "v1") for file in on_hub.repo.at(ref).files.values() if file.lfs}
    assert stored_for(on_hub.repo) == live | others
    assert publish.audit(on_hub.target, "full").ok


@pytest.mark.slow
def test_a_report_on_the_hub_goes_unless_git_or_a_branch_holds_it(project, on_hub):
    project.publish(notes(project, **PLAIN_WITH_REPORT), on_hub)
    report = on_hub.repo.at().files["notes.report.html"]
    on_hub.repo.branches["mine"] = on_hub.hub.head(REPO)
    assert "The branch mine" in purge(project, on_hub).remaining[0]
    del on_hub.repo.branches["mine"]
    assert purge(project, on_hub).remaining == []
    assert report.sha256 in on_hub.repo.erased

    in_git = on_hub.hub.contents.put(SECRET.encode(), lfs=False)
    live = on_hub.repo.at().files["notes.report.html"]
    for file in (in_git, live):
        on_hub.repo.commit({"notes.report.html": file}, "Describe notes.nra")
    assert "in git's history" in purge(project, on_hub).remaining[0]
