"""Lays out the Hub's own conversion of a dataset to Parquet, which has no card to say what its folders mean.

Its files are CONFIG/SPLIT/0000.parquet. A split of over 10,000 files lies in SPLIT-part0, SPLIT-part1 and so on. Where
the Hub stopped converting after 5 GB, the folder is partial-SPLIT.
"""

import re

from nra_reader.errors import SourceError, UsageError
from nra_reader.storage.addresses import HubAddress, parse_hub_address
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.files import SourceFiles

BRANCH = "refs/convert/parquet"
_FILE = re.compile(r"(?P<config>[^/]+)/(?P<partial>partial-)?(?P<split>[^/-]+)(-part\d+)?/[^/]+\.parquet")


def is_conversion(found: SourceFiles, settings: SourceSettings) -> bool:
    """Tell whether the source names the conversion's branch, or a commit that holds nothing but converted files."""
    revision = parse_hub_address(settings.paths[0]).revision or settings.revision or ""
    names = [file.name for file in found.files if file.name != ".gitattributes"]
    if revision == BRANCH:
        return any(map(_FILE.fullmatch, names))
    if not re.fullmatch(r"[0-9a-f]{7,40}", revision) or not names:
        return False
    # A repo of the user's own may have folders such as train/en/, where the split comes first.
    return all(
        _FILE.fullmatch(name)
        and re.search(r"/\d{4}\.parquet$", name)
        and not name.startswith(("train/", "validation/", "test/"))
        for name in names
    )


def lay_out(found: SourceFiles, repo: HubAddress, settings: SourceSettings) -> None:
    """Narrow `found` to the files of one config, with their splits. Refuse a split that was converted only in part."""
    matches = list(filter(None, (_FILE.fullmatch(file.name) for file in found.files)))
    config = _chosen_config(repo, settings.config, sorted({match["config"] for match in matches}))
    matches = [match for match in matches if match["config"] == config]
    for match in matches:
        if match["partial"] and (not settings.splits or match["split"] in settings.splits):
            folder = match.string.rpartition("/")[0]
            raise SourceError(
                f'The Hub converted only the start of the split "{match["split"]}" of {repo.repo_id}. '
                "For all of it, name the dataset's own files as the source. "
                f"For that start alone, name hf://datasets/{repo.repo_id}@{BRANCH}/{folder}."
            )
    found.splits = {match.string: match["split"] for match in matches}
    found.files = [file for file in found.files if file.name in found.splits]
    found.kind = "table"
    found.config = config


def config_error(repo: HubAddress, asked: str | None, available: str) -> UsageError:
    """Return the error for a config that the dataset lacks, or for several configs of which none was asked for."""
    problem = f'has no config "{asked}"' if asked else "has several configs"
    return UsageError(f"{repo.repo_id} {problem} (it has: {available}). Set source.config to one.", settings=["config"])


def _chosen_config(repo: HubAddress, asked: str | None, configs: list[str]) -> str:
    """Return the config that was asked for, or else the only one, or else `default`. Raise if it is not there."""
    if asked is None and len(configs) == 1:
        return configs[0]
    config = asked or "default"
    if config not in configs:
        raise config_error(repo, asked, ", ".join(configs))
    return config
