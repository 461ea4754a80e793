"""What a Hub repo keeps of an archive's former files: large files in its storage, and small ones in git's history."""

from collections.abc import Iterator, Sequence
from functools import partial

from huggingface_hub import HfApi, RepoFile

from nra_reader.errors import PublishError
from nra_writer.publish.targets.base import OldCopies, is_file_of, report_name
from nra_writer.publish.targets.hub_calls import call_hub

_MAIN = "main"


def superseded_files(repo_id: str, roots: Sequence[str], *, erase: bool) -> OldCopies:
    """Find the old files of the archives `roots` that a repo keeps, and with `erase` delete those in its storage.

    A purge has cleared `main` and each tag, so whatever else the repo holds of these archives is superseded. Files on
    other branches, and reports in git's history, cannot be deleted here, and are listed as remaining.
    """
    api = HfApi()
    refs = call_hub(repo_id, "list its branches", partial(api.list_repo_refs, repo_id, repo_type="dataset"))
    purged_refs = [_MAIN, *(tag.name for tag in refs.tags)]
    live_files = [file for ref in purged_refs for file in _files_at(repo_id, ref)]
    ids_to_leave = {_id_of(file) for file in live_files}
    copies = OldCopies(are_kept=True)

    # Another branch is the user's own, and deleting its files would break it.
    for branch in (branch.name for branch in refs.branches if branch.name != _MAIN):
        files = [file for file in _files_at(repo_id, branch) if _id_of(file) not in ids_to_leave]
        archive_paths = [file.path for file in files if is_file_of(file.path, roots)]
        if archive_paths:
            copies.remaining.append(f"The branch {branch} has its own {archive_paths[0]}. Delete that branch.")
        ids_to_leave.update(map(_id_of, files))

    for commit, report in _reports_in_git(repo_id, purged_refs, roots):
        if _id_of(report) not in ids_to_leave:
            ids_to_leave.add(_id_of(report))
            copies.remaining.append(
                f"{report.path} of the commit {commit[:12]} is in git's history. Squash the history of main "
                "(HfApi.super_squash_history), and delete or squash each tag that has that commit behind it."
            )

    try:
        stored_files = call_hub(
            repo_id, "list its storage", lambda: list(api.list_lfs_files(repo_id, repo_type="dataset"))
        )
        old_files = [
            file for file in stored_files if file.file_oid not in ids_to_leave and is_file_of(file.filename, roots)
        ]
        if erase and old_files:
            # Rewriting the history would change the id of every commit, which readers and releases name.
            delete = partial(
                api.permanently_delete_lfs_files, repo_id, old_files, rewrite_history=False, repo_type="dataset"
            )
            call_hub(repo_id, "delete superseded files from its storage", delete)
    except PublishError as error:
        copies.remaining.append(f"Superseded files stay in the repo's storage. {error}")
    else:
        copies.erasable += [
            f"{file.filename} of an earlier commit (SHA-256 {file.file_oid[:12]})" for file in old_files
        ]
    return copies


def _id_of(file: RepoFile) -> str:
    """Return the hash that identifies a file's content: its SHA-256 in the repo's storage, or else its git blob id."""
    return file.lfs.sha256 if file.lfs else file.blob_id


def _files_at(repo_id: str, revision: str) -> list[RepoFile]:
    """Return every file of the repo at a revision, in all of its folders."""

    def listing() -> list[RepoFile]:
        entries = HfApi().list_repo_tree(repo_id, recursive=True, revision=revision, repo_type="dataset")
        return [entry for entry in entries if isinstance(entry, RepoFile)]

    return call_hub(repo_id, "list its files", listing)


def _reports_in_git(repo_id: str, refs: Sequence[str], roots: Sequence[str]) -> Iterator[tuple[str, RepoFile]]:
    """Yield each report of these archives that git's history of `refs` holds outside LFS, with its commit's id.

    Only a few commits need a look: a report arrives in a commit titled "Describe FILE", or in the one commit that a
    squashed history begins with.
    """
    api = HfApi()
    titles = {f"Describe {root}" for root in roots}
    # This dict serves as a set that keeps its order.
    commits: dict[str, None] = {}
    for ref in refs:
        listing = partial(api.list_repo_commits, repo_id, repo_type="dataset", revision=ref)
        history = call_hub(repo_id, "list its commits", listing)
        for commit_info in history:
            is_first_commit = commit_info is history[-1]
            if commit_info.title in titles or is_first_commit:
                commits[commit_info.commit_id] = None
    for commit in commits:
        look = partial(api.get_paths_info, repo_id, list(map(report_name, roots)), revision=commit, repo_type="dataset")
        for file in call_hub(repo_id, "look for old reports", look):
            if isinstance(file, RepoFile) and not file.lfs:
                yield commit, file
