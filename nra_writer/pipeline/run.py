"""Building one archive on this machine, with no Prefect. `pack`, `write` and `rekey` all end here."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nra_reader.errors import NraError, UsageError, explain_os_error
from nra_reader.files import user_path
from nra_reader.format.keys import KeyLike, writing_key
from nra_reader.progress import OnProgress, ignore_progress
from nra_reader.storage.addresses import is_s3, parse_s3_address
from nra_writer.manifest import Manifest
from nra_writer.net import telemetry
from nra_writer.pipeline import history
from nra_writer.pipeline.cleaning import force_rebuild
from nra_writer.pipeline.coordinator.engine import run_build
from nra_writer.pipeline.executors.local import LocalExecutor
from nra_writer.pipeline.executors.retry import retry_delays
from nra_writer.pipeline.interfaces import Summary
from nra_writer.pipeline.local_store import LocalVolumeStore, require_replaceable
from nra_writer.pipeline.plan import Plan, Previous
from nra_writer.pipeline.planning import plan_build
from nra_writer.pipeline.reuse import is_work_discarded
from nra_writer.pipeline.signatures import signature_of
from nra_writer.pipeline.state.mirror import cache_folder
from nra_writer.pipeline.state.places import locked
from nra_writer.pipeline.state.work import WorkFolder, bytes_in
from nra_writer.sources import python
from nra_writer.sources.base import Listing

if TYPE_CHECKING:
    from nra_writer.pipeline.bucket_store import BucketVolumeStore

PathLike = str | os.PathLike[str]
# Below this, starting processes takes longer than the work, and so does reading about kept work.
_SMALL_BYTES = 8_000_000
_SCRATCH = "source"


def pack_manifest(
    manifest: Manifest,
    output: PathLike,
    *,
    key: KeyLike | None = None,
    verify: bool = False,
    force: bool = False,
    limit: int | None = None,
    reading: int | None = None,
    transform: Callable[[Any], Any] | str | None = None,
    list_shards: Callable[[Path], Listing] | None = None,
    on_progress: OnProgress = ignore_progress,
    announce: Callable[[str], object] = print,
) -> Summary:
    """`list_shards` stands in for the manifest's source. It is given a local folder that lasts for this call."""
    target = output_path(output)
    if key is not None and not manifest.archive.encrypt:
        raise UsageError("A key was named for an archive that is not to be encrypted. Leave one of the two out.")
    if not manifest.archive.encrypt and str(target).lower().endswith(".enc.nra"):
        raise UsageError(
            f"{target} says that it is encrypted, so no reader would open it plain. Take `.enc` out of it."
        )
    if manifest.name == "pack":
        manifest = replace(manifest, name=str(target).rpartition("/")[2])
    require_replaceable(target)
    secret = None
    if manifest.archive.encrypt:
        secret = writing_key(manifest.archive.key if key is None else key, may_create=True, announce=announce)
    work = work_folder_of(target)
    store, exclude = _store_for(target, work.path / "volumes-of-this-output")
    store.check_access()
    try:
        with telemetry.off, locked(work.path):
            if force:
                force_rebuild(work.path)
            listing = None
            try:
                with ExitStack() as running:
                    executor = LocalExecutor(manifest.run.workers, secret, delays=retry_delays())
                    # Workers that are forked first carry no copy of the listing. The user's code runs before them.
                    if not (has_code := list_shards or transform or manifest.code):
                        running.enter_context(executor)
                    listing = list_shards(work.path / _SCRATCH) if list_shards else None
                    previous = Previous()
                    if not listing:
                        previous = history.of_output(str(target), secret, store.of_root())
                    if previous.address and not force:
                        previous = replace(previous, reading=history.reading_of(str(target), manifest, secret))
                    plan = plan_build(
                        manifest,
                        work.path,
                        secret,
                        limit=limit,
                        exclude=exclude,
                        listing=listing,
                        transform=transform,
                        previous=previous,
                        reading=reading,
                    )
                    for warning in history.warnings(plan, str(target)):
                        announce(warning)
                    if _needs_new_workers(plan):
                        executor.work_in_new_processes()
                    elif is_small(plan):
                        executor.work_in_process()
                    if has_code:
                        running.enter_context(executor)
                    built = run_build(plan, executor, store, verify=verify, on_progress=on_progress)
                # Another program may have put a file there during the build.
                require_replaceable(target)
                store.note(store.of_root())
                store.put_root(built.root)
                history.remember(str(target), built.volumes)
                history.remember_reading(str(target), plan)
            except BaseException as error:
                shutil.rmtree(work.path / _SCRATCH, ignore_errors=True)
                if (listing and listing.stream) or is_work_discarded(work):
                    store.keep_only(store.of_root())
                    _remove_work(work, keep_remarks=isinstance(error, NraError) and error.path == str(work.remarks))
                else:
                    _tidy_after_failure(work, error)
                raise
            store.keep_only({volume.name for volume in built.volumes})
            summary = built.summary
            _remove_work(work, keep_remarks=bool(summary.rejected or summary.dropped or summary.notices))
    except OSError as error:
        raise explain_os_error(error) from None
    return summary


def output_path(output: PathLike) -> Path | str:
    """A local path, or an s3:// address."""
    if is_s3(text := os.fspath(output)):
        if not (address := parse_s3_address(text)).key.endswith(".nra"):
            raise UsageError(f"{address} names no archive. End it in a name such as data.nra.")
        return str(address)
    target = user_path(output).absolute()
    if "://" in os.fspath(output) or (target.exists() and not target.is_file()):
        raise UsageError(f"{output} is no place for a file. Name one such as data.nra or s3://BUCKET/data.nra.")
    if target.exists() and target.suffix != ".nra":
        raise UsageError(f"{output} exists, and is not an .nra file. Choose another name, such as data.nra.")
    return target


def work_folder_of(output: Path | str) -> WorkFolder:
    """Beside a local output, so that the finished file only has to be renamed."""
    if isinstance(output, str):
        return WorkFolder(cache_folder() / "pack" / signature_of(output))
    return WorkFolder(output.with_name(f".{output.name[:200]}.work"))


def _store_for(output: Path | str, ours: Path) -> tuple["LocalVolumeStore | BucketVolumeStore", list[Path | str]]:
    """With what a source around the output must pass over."""
    if isinstance(output, Path):
        return (store := LocalVolumeStore(output, ours)), [output, store.folder]
    from nra_writer.pipeline.bucket_store import BucketVolumeStore

    return BucketVolumeStore(parse_s3_address(output), ours), [output]


def _needs_new_workers(plan: Plan) -> bool:
    code = [plan.context.transform, plan.context.source_code]
    return any(one.needs_new_workers for one in code if one) or python.needs_new_workers(plan.listing)


def is_small(plan: Plan) -> bool:
    shards = plan.listing.shards
    size = sum(shard.size for shard in shards)
    # The user's code may take any time, however little it reads.
    if plan.later_tasks or (len(shards) > 1 and (plan.context.transform or shards[0].kind == "python")):
        return False
    # One shard of rows has no use for a second process, which would import PyArrow all over again.
    is_light = size < _SMALL_BYTES or (len(shards) == 1 and plan.context.archive.rows == "grouped")
    return plan.manifest.run.workers is None and is_light and not any(shard.downloads for shard in shards)


def _tidy_after_failure(work: WorkFolder, error: BaseException) -> None:
    work.remove_leftovers()
    size = sum(bytes_in(folder) for folder in (work.parts, work.volumes, work.downloads, work.first_pass))
    if size < _SMALL_BYTES and not work.has_several_volumes():
        _remove_work(work, keep_remarks=isinstance(error, NraError) and error.path == str(work.remarks))
    elif isinstance(error, NraError):
        error.args = (
            f"{error}\nThe same command carries on from the work in {work.path}. Delete that to start afresh.",
        )


def _remove_work(work: WorkFolder, keep_remarks: bool) -> None:
    for path in work.path.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif not (keep_remarks and path == work.remarks):
            path.unlink()
    if not any(work.path.iterdir()):
        work.path.rmdir()
