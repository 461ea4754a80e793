"""Finds the files of a repo on the Hub, at one commit."""

import itertools
from operator import attrgetter

from huggingface_hub import HfApi, RepoFile

from nra_reader.errors import SourceError, UsageError
from nra_reader.storage.addresses import HubAddress, is_hub, parse_hub_address
from nra_writer.manifest.source import SourceSettings
from nra_writer.net.hub import ask_hub
from nra_writer.sample import Skip
from nra_writer.sources.discovery.patterns import expand_braces, is_glob, matcher
from nra_writer.sources.discovery.private import glob_for
from nra_writer.sources.discovery.walk import JUNK
from nra_writer.sources.files import SourceFile, SourceFiles


def find_on_hub(settings: SourceSettings, commit: str | None) -> SourceFiles:
    """List the files that a source's `hf://` addresses name, at `commit` or else at the revision's latest commit."""
    repo, paths = _one_repo(settings)
    api = HfApi()
    requested_repo = repo._replace(revision=commit or repo.revision)
    info = ask_hub(
        lambda: api.repo_info(repo.repo_id, repo_type=repo.repo_type, revision=requested_repo.revision),
        requested_repo,
    )
    # Anyone may list a gated repo. Checking access here spares a later refusal from a library that hides its cause.
    if getattr(info, "gated", False):
        ask_hub(lambda: api.auth_check(repo.repo_id, repo_type=repo.repo_type), repo)
    pinned_repo = repo._replace(revision=info.sha)
    base = _fixed_folder(paths)
    tree = ask_hub(
        lambda: list(
            api.list_repo_tree(repo.repo_id, base or None, recursive=True, repo_type=repo.repo_type, revision=info.sha)
        ),
        pinned_repo._replace(path=base),
    )
    root = f"{pinned_repo}/"
    files = [
        SourceFile(entry.path, entry.size, _checksum(entry), root, entry.path)
        for entry in tree
        if isinstance(entry, RepoFile)
    ]
    files.sort(key=attrgetter("name"))
    origin = ", ".join(str(repo._replace(revision=None, path=path)) for path in paths[:10])
    card = getattr(info, "card_data", None) or {}
    found = SourceFiles(files, origin, info.sha, license=str(card.get("license") or ""))
    is_whole_repo = paths == [""]
    if not is_whole_repo:
        names = {file.name for file in files}
        found.asked_for = [glob_for(path) if path in names else path for path in paths]
        found.files = _matching(files, paths, repo.repo_id)
    # A whole dataset is laid out by its card. Files that the manifest picks by name are taken as they are.
    if repo.repo_type == "dataset" and is_whole_repo and (settings.config or not settings.include):
        from nra_writer.sources.discovery.hub_dataset import lay_out

        lay_out(found, pinned_repo, settings)
    elif settings.config:
        raise UsageError(
            "source.config is for a whole dataset. Remove it, or the path after the repo's name.", settings=["config"]
        )
    elif repo.repo_type == "model" and is_whole_repo:
        found.kind = "model"
    found.remarks += [Skip(file.name, JUNK) for file in found.files if file.name == ".gitattributes"]
    found.files = [file for file in found.files if file.name != ".gitattributes"]
    return found


def _one_repo(settings: SourceSettings) -> tuple[HubAddress, list[str]]:
    """Return the one repo, with its revision, that all of a source's addresses name, and their paths within it."""
    addresses = [parse_hub_address(path) for path in settings.paths if is_hub(path)]
    repos = {address._replace(path="") for address in addresses}
    if len(repos) > 1 or len(addresses) < len(settings.paths):
        raise UsageError("A source on the Hub is one repo at one revision. Give each repo a manifest of its own.")
    repo = repos.pop()
    if repo.revision and settings.revision and repo.revision != settings.revision:
        raise UsageError(
            f"{repo} names one revision, and source.revision another. Remove one of them.", settings=["revision"]
        )
    return repo._replace(revision=repo.revision or settings.revision), [address.path for address in addresses]


def _checksum(entry: RepoFile) -> str:
    """Return the hash that the Hub states for a file: SHA-256 if it is in LFS, and else its git blob id."""
    return f"sha256:{entry.lfs.sha256}" if entry.lfs else f"git-sha1:{entry.blob_id}"


def _fixed_folder(paths: list[str]) -> str:
    """Return the deepest folder that holds all that the paths could name, so that no more of the repo is listed."""
    shared = []
    for names_at_depth in zip(*(path.split("/")[:-1] for path in paths), strict=False):
        name = names_at_depth[0]
        if len(set(names_at_depth)) > 1 or is_glob(name) or "{" in name:
            break
        shared.append(name)
    return "/".join(shared)


def _matching(files: list[SourceFile], paths: list[str], repo_id: str) -> list[SourceFile]:
    """Return the files that the paths name, as files, folders, globs or brace patterns.

    Raise if a path matches nothing, or if one name that its braces spell out is missing.
    """
    by_name = {file.name: file for file in files}
    chosen_files: dict[str, SourceFile] = {}
    for path in paths:
        matched = False
        names = [path] if path in by_name else expand_braces(path)
        for name in names:
            matches = matcher([name or "*"])
            matching_files = [by_name[name]] if name in by_name else [file for file in files if matches(file.name)]
            chosen_files.update((file.name, file) for file in matching_files)
            matched = matched or bool(matching_files)
            if not matching_files and not is_glob(name):
                matched = False
                path = name
                break
        if not matched:
            examples = ", ".join(itertools.islice(by_name, 5))
            raise SourceError(f"No file of {repo_id} matches {path} (it has such as: {examples}). Check the address.")
    return list(chosen_files.values())
