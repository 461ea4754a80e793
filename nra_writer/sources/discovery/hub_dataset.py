"""Asks `datasets` how a dataset on the Hub is laid out: its config, each split's files, and its features."""

import re
from collections.abc import Container
from typing import Any

from nra_reader.errors import NraError, SourceError, UsageError
from nra_reader.storage.addresses import HubAddress
from nra_reader.storage.retry import RetryableError
from nra_writer.formats import split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.net.hub import ask_hub
from nra_writer.sources.discovery import hub_conversion
from nra_writer.sources.files import SourceFiles

_KIND_OF_BUILDER = {
    **dict.fromkeys(("parquet", "arrow", "json", "csv"), "table"),
    **dict.fromkeys(("imagefolder", "audiofolder", "videofolder", "pdffolder"), "folder"),
    "webdataset": "webdataset",
    "text": "text",
}
# What a card may say about reading its files, which `datasets` would obey and this project does not.
_CARD_OPTIONS = ("field", "columns", "filters", "names", "column_names", "skiprows", "usecols")
_PICK_FILES = "Name its files instead, as in hf://datasets/{}/data/*.parquet."


def lay_out(found: SourceFiles, repo: HubAddress, settings: SourceSettings) -> None:
    """Narrow `found`, the files of a whole dataset repo, to those of one config, and record their splits and kind."""
    if hub_conversion.is_conversion(found, settings):
        hub_conversion.lay_out(found, repo, settings)
    else:
        _lay_out_by_card(found, repo, settings)
    if found.config != "default":
        found.origin += f" ({found.config})"


def _lay_out_by_card(found: SourceFiles, repo: HubAddress, settings: SourceSettings) -> None:
    """Narrow `found` to the files that `datasets` would load for the config, and record their splits and features.

    Raise for a dataset that needs a script, is in an unknown format, or has options in its card that we do not obey.
    """
    script = f"{repo.repo_id.partition('/')[2]}.py"
    if any(file.name == script for file in found.files):
        raise SourceError(
            f"{repo.repo_id} is made by a script, {script}, and scripts are never run. Set source.revision to "
            f"{hub_conversion.BRANCH} for the Hub's own conversion. Or: {_PICK_FILES.format(repo.repo_id)}",
            settings=["revision"],
        )
    builder = _builder(repo, settings.config)
    found.kind = _KIND_OF_BUILDER.get(builder.name)
    found.config = builder.config.name
    if found.kind is None and settings.kind is None:
        raise SourceError(
            f"{repo.repo_id} is in a format, {builder.name}, that is not read as samples. "
            "Set source.kind to folder to store its files whole.",
            settings=["kind"],
        )
    options = [option for option in _CARD_OPTIONS if getattr(builder.config, option, None)]
    if options:
        raise SourceError(
            f"The card of {repo.repo_id} asks for `{options[0]}`, which is not supported. "
            + _PICK_FILES.format(repo.repo_id)
        )
    by_name = {file.name: file for file in found.files}
    found.splits = _splits_of_data_files(builder, by_name, repo, settings)
    if not found.splits:
        raise SourceError(f"`datasets` finds no data in {repo.repo_id}. {_PICK_FILES.format(repo.repo_id)}")
    names = list(found.splits)
    if found.kind == "folder":
        # `datasets` passes over captions and other files beside the media, so each joins the split of its stem.
        stems = {split_extension(name)[0]: split for name, split in found.splits.items()}
        for name in by_name:
            stem = split_extension(name)[0]
            if stem in stems:
                found.splits[name] = stems[stem]
        names = sorted(found.splits)
    found.files = [by_name[name] for name in names]
    found.features = builder.info.features.to_dict() if builder.info.features else None


def _splits_of_data_files(
    builder: Any, names: Container[str], repo: HubAddress, settings: SourceSettings
) -> dict[str, str | None]:
    """Return the split of each data file of the builder's config. `names` are the files in the repo.

    Raise if a data file lies outside the repo, or is in two splits that are both to be built.
    """
    splits: dict[str, str | None] = {}
    for split, addresses in (builder.config.data_files or {}).items():
        for address in addresses:
            name = str(address).rpartition("::")[2].removeprefix(f"{repo}/")
            if name not in names:
                raise SourceError(
                    f"{repo.repo_id} keeps data in {name}, which lies outside the "
                    "repo. Download it, and name the copy as the source."
                )
            # Splits may share a metadata table. A file of samples can be in one split only.
            is_metadata = name.rpartition("/")[2].startswith("metadata.")
            if name not in splits or is_metadata:
                splits[name] = str(split)
            elif not settings.splits or (split in settings.splits and splits[name] in settings.splits):
                raise UsageError(
                    f'{repo.repo_id} has {name} in both "{splits[name]}" and "{split}". '
                    "Choose between them with source.splits.",
                    settings=["splits"],
                )
            elif split in settings.splits:
                splits[name] = str(split)
    return splits


def _builder(repo: HubAddress, config: str | None) -> Any:
    """Return the builder that `datasets` makes for the repo's config, with its failures turned into our errors."""
    import datasets

    # This turns off telemetry. The environment variable would come too late if `datasets` was imported before.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

    def load() -> Any:
        """Load the builder, and raise RetryableError if the Hub could not be reached.

        `datasets` hides network failures: it raises these two errors without their causes, or answers from an older
        copy in its cache.
        """
        try:
            # Given a commit, `datasets` asks no other host. Given the prefix, it cannot mistake a local folder for the
            # repo.
            builder = datasets.load_dataset_builder(f"hf://datasets/{repo.repo_id}", config, revision=repo.revision)
        except (ConnectionError, FileNotFoundError) as error:
            if isinstance(error, ConnectionError) or "LocalEntryNotFoundError" in str(error):
                raise RetryableError("cannot be reached") from error
            raise
        if type(builder).__module__.endswith(".cache"):
            raise RetryableError("cannot be reached")
        return builder

    try:
        return ask_hub(load, repo)
    except NraError:
        raise
    except Exception as error:  # A card is anyone's YAML, so `datasets` can raise anything.
        configs = re.search(r"(?:available configs|Available): (\[.*\])", str(error))
        if configs:
            available = configs[1].strip("[]").replace("'", "")
            raise hub_conversion.config_error(repo, config, available) from None
        raise SourceError(
            f"`datasets` cannot lay out {repo.repo_id}: {str(error).strip().rstrip('.')}. "
            + _PICK_FILES.format(repo.repo_id)
        ) from None
