"""A dataset repo on the Hugging Face Hub as a target. It uses the client's public calls, which choose Xet or LFS."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import httpx2
from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    HfApi,
    RepoFile,
    constants,
    get_session,
    get_token,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError, RepositoryNotFoundError

from nra_reader.errors import PublishError, TransientError
from nra_reader.storage.addresses import public_address
from nra_reader.storage.retry import with_retries
from nra_writer.net.hub_timeouts import limit_silence
from nra_writer.publish.targets.base import Change, OldCopies, Repo, Snapshot, Upload
from nra_writer.publish.targets.hub_calls import TOKEN_ADVICE, PublishRetries, call_hub
from nra_writer.publish.targets.hub_history import superseded_files

_ATTRIBUTES = ".gitattributes"
# A report shows samples. A purge can delete it from the repo's storage, and could not from git's history.
_LFS_PATTERNS = (b"*.nra", b"*.report.html")
# This is given in place of the repo's `.gitignore`, whose files the client would leave out of a commit in silence.
_IGNORE_NOTHING = "# Nothing\n"
# A purge changes a tag's files on a branch, whose name is this prefix and the tag's name.
_PURGE_BRANCH_PREFIX = "nra-purge-"

# What this process has uploaded and not yet committed, so that the commit need not read those files again.
_uploaded: dict[tuple[str, str, Upload], CommitOperationAdd] = {}


class HubSnapshot:
    """The files of a Hub repo at one commit. With no commit, the repo does not exist and has no files."""

    def __init__(self, repo_id: str, commit: str | None, *, public: bool) -> None:
        self.commit = commit
        self.public = public
        self.repo: Repo | None = Repo(repo_id, f"{public_address(constants.ENDPOINT)}/datasets/{repo_id}", public)
        self._repo_id = repo_id
        self._folders: dict[str, dict[str, RepoFile]] = {}

    def sizes(self, folder: str = "") -> dict[str, int]:
        return {name: file.size for name, file in self._files(folder).items()}

    def sha256(self, path: str) -> str:
        """Return the SHA-256 that the Hub lists for a large (LFS) file, or download a small file and hash it."""
        lfs = self._file(path).lfs
        return lfs.sha256 if lfs else hashlib.sha256(self.read(path)).hexdigest()

    def read(self, path: str) -> bytes:
        """Download a small file, with retries, and check it against the hash that the Hub lists."""
        file = self._file(path)
        url = hf_hub_url(self._repo_id, path, repo_type="dataset", revision=self.commit)

        def download() -> bytes:
            token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            response = get_session().get(url, headers=headers)
            hf_raise_for_status(response)
            # What is read here is written back with changes, so a wrong byte would last.
            if not _is_content_of(file, response.content):
                raise httpx2.ReadError("the reply does not match the file's hash")
            return response.content

        return call_hub(self._repo_id, f"read {path}", download)

    def address(self, path: str) -> str:
        return f"hf://datasets/{self._repo_id}@{self.commit}/{path}"

    def is_public(self, file: str) -> bool:
        return self.public

    def _file(self, path: str) -> RepoFile:
        folder, _, name = path.rpartition("/")
        return self._files(folder)[name]

    def _files(self, folder: str) -> dict[str, RepoFile]:
        """Return the files directly in a folder at this commit, by name. The listing is cached."""

        def listing() -> dict[str, RepoFile]:
            try:
                entries = HfApi().list_repo_tree(self._repo_id, folder, revision=self.commit, repo_type="dataset")
                return {entry.path.rpartition("/")[2]: entry for entry in entries if isinstance(entry, RepoFile)}
            except RemoteEntryNotFoundError:
                return {}

        if folder not in self._folders:
            self._folders[folder] = call_hub(self._repo_id, "list its files", listing) if self.commit else {}
        return self._folders[folder]


class HubTarget:
    """A dataset repo on the Hub as a `Target`. It commits to `branch`, or else to the main branch."""

    remote = True
    # The Hub allows about 128 commits an hour. This leaves half of them to other builds.
    commit_interval = 60.0

    def __init__(self, repo_id: str, branch: str | None = None) -> None:
        self._repo_id = repo_id
        self._branch = branch
        self.address = f"hf://datasets/{repo_id}"

    def check_access(self, *, create: bool) -> None:
        """Raise unless the token may write to the repo.

        A missing repo is created, as a private one, if `create`. Otherwise this only checks that the token could create
        it.
        """
        if not get_token():
            raise PublishError(f"{self.address}: there is no Hub token. {TOKEN_ADVICE}")
        if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
            raise PublishError(f"{self.address}: HF_HUB_DISABLE_IMPLICIT_TOKEN keeps the token back. Unset it.")
        api = HfApi()
        repo_id = self._repo_id
        if self.snapshot().commit is None:
            if not create:
                return self._check_may_create()
            call_hub(
                self._repo_id,
                "create it",
                lambda: api.create_repo(repo_id, repo_type="dataset", private=True, exist_ok=True),
            )
        return call_hub(self._repo_id, "write to it", lambda: api.auth_check(repo_id, repo_type="dataset", write=True))

    def snapshot(self) -> HubSnapshot:
        return self._snapshot_at(self._branch)

    def upload(self, upload: Upload) -> None:
        """Send a file to the repo's storage, and remember that so that its commit need not read the file again."""
        _uploaded[self._cache_key(upload)] = self._send(upload)

    def commit(self, decide: Callable[[Snapshot], Change]) -> HubSnapshot:
        """Make the change that `decide` works out as one Hub commit, and return the files after it.

        The commit is a conditional write: it names its parent, so the Hub refuses it if another commit came first. It
        is then retried from a new snapshot.
        """
        policy = PublishRetries(self._repo_id, "commit")

        def attempt() -> HubSnapshot:
            """Work out the change from the latest commit, and try once to commit it on top of that."""
            # Each retry takes a new snapshot, so a commit that timed out but was made leaves nothing to do.
            snapshot = self.snapshot()
            change = decide(snapshot)
            if not change:
                return snapshot
            create_commit = partial(
                HfApi().create_commit,
                self._repo_id,
                self._operations(change, snapshot),
                repo_type="dataset",
                revision=self._branch,
                commit_message=change.title,
                parent_commit=snapshot.commit,
            )
            new_commit = policy.once(create_commit)
            new_snapshot = HubSnapshot(self._repo_id, new_commit.oid, public=snapshot.public)
            if ".gitignore" in snapshot.sizes():
                self._require_present(new_snapshot, [*(upload.path for upload in change.uploads), *change.texts])
            return new_snapshot

        return with_retries(attempt, policy)

    def tags(self) -> list[str]:
        return [name for name, is_tag in self._refs().items() if is_tag]

    def tagged(self, tag: str) -> HubSnapshot | None:
        """Return the files at the tag, or at a branch of that name, or None while the name is free."""
        # The list of refs may give an annotated tag's own id, so the commit is asked for.
        return self._snapshot_at(tag) if tag in self._refs() else None

    def tag(self, tag: str, snapshot: Snapshot, files: Mapping[str, str], texts: Mapping[str, bytes]) -> None:
        self._make_tag(tag, snapshot.commit)

    @contextmanager
    def editing(self, tag: str) -> Iterator["HubTarget"]:
        """Yield a target that commits to a new branch at the tag, and move the tag to that branch's end afterwards.

        A tag cannot be moved, only deleted and made again. In between, the branch keeps the tag's files and its name,
        so that `recover` can finish after a kill.
        """
        branch = _PURGE_BRANCH_PREFIX + tag
        old_commit = self._snapshot_at(tag).commit
        create = partial(HfApi().create_branch, self._repo_id, repo_type="dataset", exist_ok=True)
        call_hub(self._repo_id, f"make the branch {branch}", lambda: create(branch=branch, revision=old_commit))
        branch_target = HubTarget(self._repo_id, branch)
        yield branch_target
        if self._snapshot_at(tag).commit != old_commit:
            raise TransientError(f"{self.address}: {tag} was moved meanwhile. Run one purge at a time.")
        new_commit = branch_target.snapshot().commit
        self._delete_ref(HfApi().delete_tag, tag=tag)
        self._make_tag(tag, new_commit)
        self._delete_ref(HfApi().delete_branch, branch=branch)

    def recover(self) -> None:
        """Delete each branch that a killed purge left. If its tag is gone, first make the tag again from the branch."""
        refs = self._refs()
        for branch, is_tag in refs.items():
            if branch.startswith(_PURGE_BRANCH_PREFIX) and not is_tag:
                tag = branch.removeprefix(_PURGE_BRANCH_PREFIX)
                if tag not in refs:
                    self._make_tag(tag, self._snapshot_at(branch).commit)
                self._delete_ref(HfApi().delete_branch, branch=branch)

    def discard_uploads(self, roots: Sequence[str]) -> None:
        """Do nothing: the Hub collects uncommitted uploads by itself, and no address reaches them."""

    def old_copies(self, roots: Sequence[str], *, erase: bool = False) -> OldCopies:
        return superseded_files(self._repo_id, roots, erase=erase)

    def _delete_ref(self, delete: Callable[..., None], **ref: str) -> None:
        """Delete a tag or a branch if it exists. `delete` is the client's call, and `ref` is `tag=` or `branch=`."""

        def delete_if_present() -> None:
            # On a retry after a lost reply, the ref is gone already.
            if self._refs().keys() >= set(ref.values()):
                delete(self._repo_id, repo_type="dataset", **ref)

        call_hub(self._repo_id, f"delete {', '.join(ref.values())}", delete_if_present)

    def _make_tag(self, tag: str, commit: str | None) -> None:
        """Create the tag at `commit`, and raise unless it then points there."""
        # `exist_ok` makes the call safe to retry after a lost reply, but it accepts a tag that points anywhere.
        call_hub(
            self._repo_id,
            f"make the tag {tag}",
            lambda: HfApi().create_tag(self._repo_id, tag=tag, revision=commit, repo_type="dataset", exist_ok=True),
        )
        tagged = self.tagged(tag)
        if tagged is None:
            raise TransientError(f"{self.address} did not keep the tag {tag}. Release it again.")
        if tagged.commit != commit:
            raise PublishError(f"{self.address}: {tag} was made meanwhile, and a tag never moves. Choose another.")

    def _snapshot_at(self, revision: str | None) -> HubSnapshot:
        """Return the snapshot at a revision, or at the main branch for None.

        A missing repo gives one with no commit.
        """

        def look() -> HubSnapshot:
            """Ask the Hub once for the revision's commit, and for whether the repo is private."""
            try:
                info = HfApi().dataset_info(self._repo_id, revision=revision, expand=["sha", "private"])
            except RepositoryNotFoundError as error:
                # Only a 404 means that the repo is missing. Without a token, a private repo raises this error too.
                if error.response.status_code != 404 or revision:
                    raise
                return HubSnapshot(self._repo_id, None, public=False)
            if not info.sha:
                raise httpx2.ReadError("the reply names no commit")
            return HubSnapshot(self._repo_id, info.sha, public=info.private is not True)

        return call_hub(self._repo_id, "look it up", look)

    def _refs(self) -> dict[str, bool]:
        """Return the name of each branch and tag, with True for a tag. A missing repo has none."""

        def listing() -> dict[str, bool]:
            try:
                refs = HfApi().list_repo_refs(self._repo_id, repo_type="dataset")
            except RepositoryNotFoundError:
                return {}
            return {ref.name: False for ref in refs.branches} | {ref.name: True for ref in refs.tags}

        return call_hub(self._repo_id, "list its tags", listing)

    def _check_may_create(self) -> None:
        """Raise if the token is read-only, or if the repo's owner is neither its account nor one of its organisations.

        That is as much as can be told without creating the repo.
        """
        account = call_hub(self._repo_id, "check the token", HfApi().whoami)
        owners = {owner["name"].lower() for owner in (account, *account.get("orgs", []))}
        role = account.get("auth", {}).get("accessToken", {}).get("role")
        if role == "read" or self._repo_id.partition("/")[0].lower() not in owners:
            raise PublishError(
                f"{self.address} does not exist, and {account['name']}'s token cannot create it. {TOKEN_ADVICE}"
            )

    def _cache_key(self, upload: Upload) -> tuple[str, str, Upload]:
        """Return the cache key of an upload in `_uploaded`, which every target in this process shares."""
        return constants.ENDPOINT, self._repo_id, upload

    def _operations(self, change: Change, snapshot: HubSnapshot) -> list[CommitOperation]:
        """Return the client's operations for a change, with every file uploaded and our LFS rules in `.gitattributes`.

        They are made anew for each try, because the client leaves out a file that was in place when it first asked
        about it.
        """
        texts = dict(change.texts)
        attributes = snapshot.read(_ATTRIBUTES) if _ATTRIBUTES in snapshot.sizes() else b""
        patterns = {line.split()[0] for line in attributes.splitlines() if line.strip()}
        missing_patterns = [pattern for pattern in _LFS_PATTERNS if pattern not in patterns]
        if missing_patterns:
            if attributes and not attributes.endswith(b"\n"):
                attributes += b"\n"
            for pattern in missing_patterns:
                attributes += pattern + b" filter=lfs diff=lfs merge=lfs -text\n"
            texts[_ATTRIBUTES] = attributes
        text_additions = [CommitOperationAdd(path, text) for path, text in texts.items()]
        self._preupload(text_additions)
        file_additions = [self._take_addition(upload) for upload in change.uploads]
        deletions = [CommitOperationDelete(path, is_folder=False) for path in change.removals]
        copies = [CommitOperationCopy(path, second_path, snapshot.commit) for path, second_path in change.copies]
        return [*copies, *file_additions, *text_additions, *deletions]

    def _take_addition(self, upload: Upload) -> CommitOperationAdd:
        """Return the operation of a file that was uploaded ahead, which serves only once, or else upload the file."""
        addition = _uploaded.pop(self._cache_key(upload), None)
        return self._send(upload) if addition is None else addition

    def _send(self, upload: Upload) -> CommitOperationAdd:
        """Upload a file to the repo's storage, check its hash, and return the operation that will commit it."""
        if not upload.file.is_file():
            raise PublishError(f"{upload.file} is gone, so it cannot be uploaded. Run it again.")
        addition = CommitOperationAdd(upload.path, upload.file)
        self._preupload([addition])
        if upload.sha256 not in (None, addition.upload_info.sha256.hex()):
            raise PublishError(f"{upload.file} changed while it was sent to {self.address}. Publish it again.")
        return addition

    def _preupload(self, additions: list[CommitOperationAdd]) -> None:
        """Upload the large files among `additions` to the repo's storage, with retries, without committing them."""
        call_hub(
            self._repo_id,
            f"upload {', '.join(addition.path_in_repo for addition in additions)}",
            lambda: HfApi().preupload_lfs_files(
                self._repo_id,
                additions,
                repo_type="dataset",
                revision=self._branch,
                free_memory=False,
                gitignore_content=_IGNORE_NOTHING,
            ),
        )

    def _require_present(self, snapshot: HubSnapshot, paths: list[str]) -> None:
        """Raise if a path that was just committed is missing, which means that the repo's `.gitignore` dropped it."""
        for path in paths:
            folder, _, name = path.rpartition("/")
            if name not in snapshot.sizes(folder):
                raise PublishError(f"{self.address}: its .gitignore shuts out {path}. Remove that rule.")


def account() -> str | None:
    """Return the name of the Hub account that owns the token, or None if no token is set. It does not retry."""
    if not get_token():
        return None
    with suppress(httpx2.TransportError, OSError, ValueError, KeyError):
        try:
            limit_silence()
            return str(HfApi().whoami()["name"])
        except HfHubHTTPError as error:
            if error.response.status_code == 401:
                raise PublishError("The Hub refuses the token. Set HF_TOKEN anew, or run `hf auth login`.") from None
    raise TransientError(f"{public_address(constants.ENDPOINT)} did not say whose the token is.")


def _is_content_of(file: RepoFile, content: bytes) -> bool:
    """Return whether `content` has the hash that the Hub lists for the file: its SHA-256, or its git blob id."""
    if file.lfs:
        return hashlib.sha256(content).hexdigest() == file.lfs.sha256
    algorithm = "sha256" if len(file.blob_id) == 64 else "sha1"
    return hashlib.new(algorithm, b"blob %d\0%b" % (len(content), content)).hexdigest() == file.blob_id
