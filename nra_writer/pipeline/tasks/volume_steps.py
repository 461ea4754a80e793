"""The steps that work on a volume or on the root, each with the files that it reads and writes."""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from nra_reader.errors import DamagedArchiveError
from nra_reader.format.head import volume_name
from nra_reader.format.records import Contents
from nra_writer.pipeline.context import BuildContext, ShardTask
from nra_writer.pipeline.executors.runner import Step
from nra_writer.pipeline.interfaces import VolumeStore
from nra_writer.pipeline.plan import SourceVolume
from nra_writer.pipeline.state.receipts import ShortReceipt, VolumeReceipt
from nra_writer.pipeline.state.work import DEDUP_INDEX, STATS, WorkFolder
from nra_writer.pipeline.tasks.assemble import RepeatedKey, assemble, assemble_root
from nra_writer.pipeline.tasks.restore import SIDE_FILES, adopt, restore
from nra_writer.pipeline.volume_plan import VolumePlan
from nra_writer.writer.volume import Overview


def assembling(
    work: WorkFolder, volume: VolumePlan, signature: str, store: VolumeStore, verify: bool
) -> Step[VolumeReceipt]:
    """Return the step that makes a volume from its saved plan and its parts.

    With its follow-ups, a worker that shares no disk sends the volume over the network once, straight to the store.
    """
    follow_ups: list[Callable[[BuildContext, VolumeReceipt], VolumeReceipt]] = []
    if verify:
        follow_ups.append(verify_volume)
    if volume.overview is None:
        follow_ups += [partial(_upload, store=store), partial(_commit_and_delete, store=store)]
    inputs = [work.volume_file(volume.number, extension) for extension in ("plan", DEDUP_INDEX)]
    inputs += work.part_files(part.signature for part in volume.parts)
    return Step(
        f"assemble volume {volume.position}",
        partial(assemble, number=volume.number, signature=signature),
        inputs=inputs,
        outputs=[work.volume_file(volume.number, extension) for extension in ("nra", STATS, "remarks", "names")],
        follow_ups=follow_ups,
    )


def verifying(work: WorkFolder, receipt: VolumeReceipt) -> Step[VolumeReceipt]:
    file = work.volume_file(receipt.number, "nra")
    return Step(f"verify volume {receipt.position}", partial(verify_volume, receipt=receipt), inputs=[file])


def uploading(work: WorkFolder, receipt: VolumeReceipt, store: VolumeStore) -> Step[VolumeReceipt]:
    file = work.volume_file(receipt.number, "nra")
    upload = partial(_upload, receipt=receipt, store=store)
    return Step(f"upload volume {receipt.position}", upload, inputs=[file], is_transfer=True)


def committing(work: WorkFolder, volumes: Sequence[VolumeReceipt], store: VolumeStore) -> Step[None]:
    files = [work.volume_file(receipt.number, "nra") for receipt in volumes]
    numbers = {volume_name(receipt.volume.digest): receipt.number for receipt in volumes}
    return Step("commit volumes", partial(_commit, numbers=numbers, store=store), inputs=files, is_transfer=True)


def checking(work: WorkFolder, receipt: VolumeReceipt) -> Step[bool]:
    """Return the step that tells whether a volume which an earlier run left is still what its receipt says."""
    check = partial(_has_digest, number=receipt.number, digest=receipt.volume.digest)
    return Step(f"check volume {receipt.position}", check, inputs=[work.volume_file(receipt.number, "nra")])


def restoring(
    work: WorkFolder, root_address: str, short: ShortReceipt, position: int, shards: range
) -> Step[VolumeReceipt | None]:
    """Return the step that makes a published volume's receipt and side files again."""
    outputs = [work.volume_file(short.number, extension) for extension in (*short.side_files, "receipt")]
    function = partial(restore, root_address=root_address, short=short, first=shards.start)
    return Step(f"keep volume {position}", function, outputs=outputs)


def adopting(
    work: WorkFolder, volume: SourceVolume, position: int, tasks: list[ShardTask], signature: str
) -> Step[VolumeReceipt | None]:
    """Return the step that makes a receipt and side files for a volume of the archive that is the build's source."""
    outputs = [work.volume_file(volume.number, extension) for extension in (*SIDE_FILES, "receipt")]
    function = partial(adopt, volume=volume, tasks=tasks, signature=signature)
    return Step(f"keep volume {position}", function, outputs=outputs)


def assembling_root(
    work: WorkFolder, numbers: list[int], overview: Overview, cut_by_name: bool
) -> Step[Contents | RepeatedKey]:
    inputs = [work.volume_file(number, extension) for number in numbers for extension in ("receipt", "names")]
    if cut_by_name:
        inputs.append(work.shared_blocks)
    function = partial(assemble_root, numbers=numbers, overview=overview, cut_by_name=cut_by_name)
    return Step("assemble the root", function, inputs=inputs, outputs=[work.root])


def verifying_root(work: WorkFolder) -> Step[None]:
    return Step("verify the root", partial(_verify_file, name=work.name_of(work.root)), inputs=[work.root])


def verify_volume(context: BuildContext, receipt: VolumeReceipt) -> VolumeReceipt:
    """Verify a volume in the work folder, and return its receipt, marked as verified."""
    _verify_file(context, context.work.name_of(context.work.volume_file(receipt.number, "nra")))
    return replace(receipt, verified=True)


def _verify_file(context: BuildContext, name: str) -> None:
    """Run every check that one file of an archive allows on this file of the work folder, and raise if one fails."""
    from nra_reader.verification.verifier import verify_one_file

    path = context.work.path / name
    problems = verify_one_file(path, context.crypto().key, context.threads).problems
    if problems:
        raise DamagedArchiveError(
            f"{path} failed verification as soon as it was written: {problems[0]}\n"
            "Its work was discarded. Check this machine's disk and memory, then run the build again."
        )


def _has_digest(context: BuildContext, number: int, digest: bytes) -> bool:
    from nra_reader.verification.block_checks import has_digest

    return has_digest(context.work.volume_file(number, "nra"), digest, context.threads)


def _upload(context: BuildContext, receipt: VolumeReceipt, store: VolumeStore) -> VolumeReceipt:
    store.upload(volume_name(receipt.volume.digest), context.work.volume_file(receipt.number, "nra"))
    return receipt


def _commit(context: BuildContext, numbers: dict[str, int], store: VolumeStore) -> None:
    """Commit uploaded volumes. `numbers` has each volume's number under its name in the store."""
    store.commit({name: context.work.volume_file(number, "nra") for name, number in numbers.items()})


def _commit_and_delete(context: BuildContext, receipt: VolumeReceipt, store: VolumeStore) -> VolumeReceipt:
    """Commit one uploaded volume and delete its file, which is then no output that has to be moved."""
    _commit(context, {volume_name(receipt.volume.digest): receipt.number}, store)
    context.work.volume_file(receipt.number, "nra").unlink(missing_ok=True)
    return receipt
