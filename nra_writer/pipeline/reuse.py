"""Decides which earlier work a run may reuse.

Nobody can see what the user's code reads. So without `depends_on`, and under `--force`, a run reuses only its own
work: it empties the work folder when it begins, and takes nothing from the published archive. A record in the work
folder says that the run is unfinished, which lets a killed run resume.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from nra_reader.errors import BrokenRuleError, NraError, SourceError, UsageError, UserCodeError
from nra_writer.pipeline.dependencies import Dependencies
from nra_writer.pipeline.state.work import WorkFolder

# These failures ask the user to mend the data or the code, and a file that the code reads may be what gets mended.
# A run that ends for another reason, such as a lost server or a full disk, resumes as a killed one does.
ERRORS_TO_MEND = (UserCodeError, BrokenRuleError, SourceError, UsageError)


class _UnfinishedRun(Struct):
    """The record that a run keeps in its work folder until it has succeeded."""

    # The signature of the code that made the work in the folder. It is empty if no run may resume from that work.
    signature: str
    forced: bool


class Reuse(Struct, frozen=True):
    """What one run may take from earlier runs."""

    work: WorkFolder
    # A signature of the user's code and its dependencies.
    signature: str
    has_code: bool
    # None if the user has not said what the code depends on.
    dependencies: Dependencies | None
    # The record that a killed or failed run left, if there is one.
    unfinished: _UnfinishedRun | None

    @property
    def is_forced(self) -> bool:
        """Return whether `--force` was given, to this run or to an earlier one that has not finished."""
        return self.unfinished is not None and self.unfinished.forced

    @property
    def has_unknown_inputs(self) -> bool:
        """Return whether the build runs code of the user's without `depends_on`, so that it may read any file."""
        return self.has_code and self.dependencies is None

    @property
    def allows_finished_work(self) -> bool:
        """Return whether this run may keep what an earlier, finished build has made or published."""
        return not (self.is_forced or self.has_unknown_inputs)

    @property
    def resumes(self) -> bool:
        """Return whether this run carries on from an unfinished run with the same code and dependencies."""
        return self.unfinished is not None and self.unfinished.signature == self.signature

    @property
    def starts_afresh(self) -> bool:
        """Return whether this run discards the work that lies in the work folder."""
        if self.unfinished is None:
            return self.has_unknown_inputs
        return not self.resumes

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enclose a build: first clear the work that may not be reused, and record that a run is unfinished.

        Afterwards, raise if the dependencies changed meanwhile. The caller holds the work folder's lock.
        """
        if self.starts_afresh:
            for folder in (self.work.parts, self.work.first_pass, self.work.volumes):
                self.work.clear(folder)
        if self.has_code or self.unfinished:
            _save(self.work, _UnfinishedRun(self.signature, self.is_forced))
        try:
            yield
        except ERRORS_TO_MEND:
            self.distrust_work()
            raise
        self._require_unchanged_dependencies()

    def distrust_work(self) -> None:
        """After a failure that the user must mend, make the next run start afresh if the code may read anything."""
        if self.has_unknown_inputs:
            self._discard_work()

    def _require_unchanged_dependencies(self) -> None:
        """Raise if a file in `depends_on` changed during the build, and keep the next run from resuming its work."""
        if self.dependencies is None:
            return
        try:
            self.dependencies.require_unchanged()
        except NraError:
            self._discard_work()
            raise

    def _discard_work(self) -> None:
        """Record that no run may resume from the work in the folder. The next run deletes that work."""
        # An error here must not hide the one that ended the run.
        with suppress(NraError, OSError):
            _save(self.work, _UnfinishedRun("", self.is_forced))


def read_reuse(work: WorkFolder, signature: str, has_code: bool, dependencies: Dependencies | None) -> Reuse:
    """Return what a run with this code may reuse, given the record that an unfinished run left in `work`, if any."""
    return Reuse(work, signature, has_code, dependencies, work.load(work.run_record, _UnfinishedRun))


def force_next_run(work: WorkFolder) -> None:
    """Make the next plan in this folder redo everything. That holds for each run until one has published."""
    _save(work, _UnfinishedRun("", forced=True))
    work.remove([work.pinned_commit])
    work.clear(work.downloads)
    work.clear(work.edits)


def is_work_discarded(work: WorkFolder) -> bool:
    """Return whether the last run in this local folder left work from which no run may resume."""
    record = work.load(work.run_record, _UnfinishedRun)
    return record is not None and not record.signature


def _save(work: WorkFolder, record: _UnfinishedRun) -> None:
    work.save(work.run_record, record)
