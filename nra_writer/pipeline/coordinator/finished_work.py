"""The one look-up for finished work: by signature, in the work folder, the published archive and the source archive."""

from collections.abc import Iterable
from concurrent.futures import Future
from functools import cached_property, partial
from pathlib import Path

from nra_reader.format.head import volume_name
from nra_writer.pipeline.context import ShardTask
from nra_writer.pipeline.coordinator.cuts import VolumeCuts
from nra_writer.pipeline.executors.runner import Step, StepRunner
from nra_writer.pipeline.interfaces import VolumeStore
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.receipts import VolumeReceipt
from nra_writer.pipeline.tasks import volume_steps
from nra_writer.pipeline.tasks.carry_over import PublishedPart, carry_over, published_parts
from nra_writer.pipeline.tasks.convert import Converted
from nra_writer.pipeline.tasks.shard_jobs import ShardJob


class FinishedWork:
    """Finds the volumes, parts and fingerprints that one pass over the shards need not make again.

    `plan.reuse` is the switch. A run that may not reuse finished work has emptied the work folder, so only its own
    work lies there, and it is shown nothing of the published archive.
    """

    def __init__(self, plan: Plan, runner: StepRunner) -> None:
        self._plan = plan
        self._work = plan.context.work
        self._runner = runner
        self._published_volumes = plan.previous.volumes if plan.reuse.allows_finished_work else []
        self._files_by_folder: dict[Path, dict[Path, int]] = {}
        self._stored_sizes: dict[str, int] | None = None

    def step_to_reuse(self, job: ShardJob, task: ShardTask) -> Step[Converted | None] | None:
        """Return a step that gets a shard's result from earlier work, or None if no earlier work has its signature."""
        files = job.files(self._plan.context, task)
        receipt_file = files[-1]
        if receipt_file in self._files_in(receipt_file.parent):
            return Step(f"check {task.shard.name}", partial(job.check, task=task), inputs=files)
        if job.makes_parts and task.signature in self._published_parts:
            copy = partial(carry_over, task=task, published=self._published_parts[task.signature])
            return Step(f"copy {task.shard.name}", copy, outputs=files)
        return None

    def find_volumes(self, cuts: VolumeCuts, store: VolumeStore, verify: bool) -> list[VolumeReceipt]:
        """Return the receipts of the earlier volumes that the current shards would make again, in source order.

        Each such volume is in the store, or else whole in the work folder, and its side files are on this machine.
        The files of all other volumes are deleted. With `verify`, only a verified volume counts.
        """
        finished = self._volumes_in_work_folder(cuts, store, verify)
        finished |= self._volumes_in_published_archive(cuts, store, verify, set(finished))
        finished |= self._volumes_in_source_archive(cuts, store, set(finished))
        return sorted(finished.values(), key=lambda receipt: receipt.first)

    @cached_property
    def _published_parts(self) -> dict[str, PublishedPart]:
        return published_parts(self._plan.previous.address, self._published_volumes)

    def _files_in(self, folder: Path) -> dict[Path, int]:
        """Return the files that lay in a folder when it was first asked about, with their sizes."""
        if folder not in self._files_by_folder:
            self._files_by_folder[folder] = self._work.sizes(folder)
        return self._files_by_folder[folder]

    def _is_stored(self, store: VolumeStore, name: str, size: int) -> bool:
        """Return whether the store has committed this volume. The store is listed at the first call alone."""
        if self._stored_sizes is None:
            self._stored_sizes = store.held()
        return self._stored_sizes.get(name) == size

    def _volumes_in_work_folder(self, cuts: VolumeCuts, store: VolumeStore, verify: bool) -> dict[int, VolumeReceipt]:
        """Return the usable receipts in the work folder, by volume number, and delete the files of all others."""
        work = self._work
        files = work.sizes(work.volumes)
        small_files = work.local_copies(path for path in files if path.suffix not in (".nra", ".plan"))
        finished = {}
        for path in sorted(path for path in small_files if path.suffix == ".receipt"):
            receipt = self._current_receipt(path, cuts)
            if receipt is None or (verify and not receipt.verified):
                continue
            volume_file = path.with_suffix(".nra")
            name = volume_name(receipt.volume.digest)
            if not cuts.is_whole_archive(receipt.shards) and self._is_stored(store, name, receipt.volume.size):
                finished[receipt.number] = receipt
                if volume_file in files:
                    work.remove([volume_file])
            elif volume_file in files and self._runner.run(volume_steps.checking(work, receipt)):
                finished[receipt.number] = receipt
        work.remove(path for path in files if not (path.stem.isdigit() and int(path.stem) in finished))
        return finished

    def _current_receipt(self, path: Path, cuts: VolumeCuts) -> VolumeReceipt | None:
        """Return the volume receipt at `path`, with its shards' current numbers, or None if it is stale or damaged."""
        receipt = receipts.load(path, VolumeReceipt)
        if receipt is None or path != self._work.volume_file(receipt.number, "receipt"):
            return None
        shards = cuts.shards_of(receipt.short(), receipt.first)
        if not shards or self._may_be_superseded(receipt):
            return None
        for extension, checksum in receipt.side_files.items():
            if receipts.hash_of_file(self._work.volume_file(receipt.number, extension)) != checksum:
                return None
        receipt.first = shards.start
        receipt.end = shards.stop
        return receipt

    def _may_be_superseded(self, receipt: VolumeReceipt) -> bool:
        """Return whether a forced build in another work folder may have replaced this volume of the user's code."""
        plan = self._plan
        if not plan.reuse.has_code or plan.reuse.resumes or not plan.previous.address:
            return False
        return receipt.volume.digest not in plan.previous.volume_digests

    def _volumes_in_published_archive(
        self, cuts: VolumeCuts, store: VolumeStore, verify: bool, known_numbers: set[int]
    ) -> dict[int, VolumeReceipt]:
        """Restore the receipts of the usable published volumes that the work folder lacks. Return them by number."""
        futures = []
        for position, short in enumerate(self._published_volumes):
            if short.number in known_numbers or (verify and not short.verified):
                continue
            shards = cuts.shards_of(short, earlier_first=None)
            if shards and self._is_stored(store, volume_name(short.digest), short.size):
                step = volume_steps.restoring(self._work, self._plan.previous.address, short, position, shards)
                futures.append(self._runner.start(step))
        return self._restored(futures)

    def _volumes_in_source_archive(
        self, cuts: VolumeCuts, store: VolumeStore, known_numbers: set[int]
    ) -> dict[int, VolumeReceipt]:
        """Make receipts for those of a source archive's volumes that may stay as they are. Return them by number."""
        futures = []
        for position, volume in enumerate(self._plan.source_volumes):
            file = volume.file
            if file and volume.number not in known_numbers and self._is_stored(store, file.name, file.size):
                tasks = [self._plan.tasks[shard] for shard in volume.shards]
                step = volume_steps.adopting(self._work, volume, position, tasks, cuts.signature(volume.shards))
                futures.append(self._runner.start(step))
        return self._restored(futures)

    def _restored(self, futures: Iterable[Future[VolumeReceipt | None]]) -> dict[int, VolumeReceipt]:
        """Wait for steps that restore receipts, and fetch their side files. Return the receipts by number."""
        restored = {}
        for future in futures:
            receipt = self._runner.result(future)
            if receipt:
                self._work.local_copies(self._work.volume_file(receipt.number, name) for name in receipt.side_files)
                restored[receipt.number] = receipt
        return restored
