"""Finds a step that a run has kept, for a reader. It takes no lock, so a job may be live."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection

from budget.errors import DamagedCheckpointError, UsageError, read_named, shown
from budget.log import logger
from budget.options import values
from budget.store import checksums, exports
from budget.store.checkpoints import PARTS
from budget.store.files import Drivers, Location, temporary_folder
from budget.store.folder import RunFolder
from budget.store.summary import SUMMARY, Result
from budget.timing.clock import Clock

_TRIES = 10
# What the refusals of a resume end with. It is no cure for a load.
_OF_A_RESUME = re.compile(r",? or (choose )?a new model_dir")


class NothingToLoadError(UsageError):
    """The step is not kept, or not in a form that can be read here."""


@dataclasses.dataclass(frozen=True)
class Kept:
    """A checkpoint or an export.

    Attributes:
        files: Those of an export, with their marks if it has any. None for a checkpoint.
        version: Tells an export from the next one in the same place.
    """

    step: int
    folder: Location
    files: exports.Marks | None = None
    version: object = None


class KeptSteps:
    """
    Args:
        exported: The names that a model's export may have. With none, `last` is a checkpoint.
    """

    def __init__(
        self, model_dir: object, drivers: Drivers | None = None, exported: Collection[str] = ()
    ) -> None:
        root = Location.at(read_named("model_dir", values.path, model_dir), drivers)
        self._run, self._exported = RunFolder(root, 0, Clock()), exported

    def load(self, step: object, take: Callable[[Kept, str], None]) -> int:
        """Has `take` read a local folder, and returns its step. `take` loads all, or nothing."""
        wanted = _read_step(step)
        with self._run.explained("read"):
            for _ in range(_TRIES):
                choices, causes = self._choices(wanted), list[str]()
                for kept in choices:
                    try:
                        self._read(kept, take, wanted)
                    except Exception as error:
                        if kept not in self._choices(wanted):
                            break  # A live job has pruned or replaced it.
                        if not isinstance(error, DamagedCheckpointError):
                            raise
                        what = "the checkpoint" if kept.files is None else "the export in"
                        causes.append(f"{what} {kept.folder.url!r} is damaged ({error})")
                        continue
                    for cause in causes:
                        logger.warning("Loaded %r, since %s.", kept.folder.url, cause)
                    return kept.step
                else:
                    if choices == self._choices(wanted):
                        raise self._nothing_to_load(wanted, causes)
        raise UsageError(
            f"The live job in {self._run.root.url!r} replaced step {wanted!r} {_TRIES} times while "
            "it was read. Pause the job, or give it a larger keep_checkpoints."
        )

    def _choices(self, wanted: int | str) -> list[Kept]:
        """In the order to try them in."""
        if wanted == "best":
            return self._best()
        saved = [Kept(*one) for one in reversed(self._run.checkpoints.kept())]
        if wanted == "last":
            return [*self._final(saved), *saved]
        return [one for one in [*saved, *self._best()] if one.step == wanted][:1]

    def _best(self) -> list[Kept]:
        best, folder = self._run.best.find()
        return (
            [Kept(best.step, folder, self._files(folder, best.files), best.serial)] if best else []
        )

    def _final(self, saved: list[Kept]) -> list[Kept]:
        """The export of a finished run, if it may hold other weights than the last checkpoint."""
        root, file = self._run.root, self._run.root / SUMMARY
        end = Result.from_json(file.read(), file.url) if self._exported and file.exists() else None
        if not (end and end.finished):
            return []
        if saved and (saved[0].step != end.step or (end.record or {}).get("scored_as_saved")):
            return []
        self._run.exports.read(is_resumed=True)
        files = self._files(root, self._run.exports.marks)
        is_of_the_end = files and not self._run.exports.is_outdated
        return [Kept(end.step, root, files, end.elapsed_secs)] if is_of_the_end else []

    def _files(self, folder: Location, marks: exports.Marks | None) -> exports.Marks:
        """Formats 1 and 2 do not list an export's files."""
        unlisted = (name for name in self._exported if (folder / name).exists())
        return dict.fromkeys(unlisted, ()) if marks is None else marks

    def _read(self, kept: Kept, take: Callable[[Kept, str], None], wanted: int | str) -> None:
        """A checkpoint's files never change. An export's may, so it is copied first."""
        with contextlib.ExitStack() as stack:
            folder = kept.folder
            if kept.files is not None or not folder.is_local:
                folder = Location.at(stack.enter_context(temporary_folder())) / "copy"
            if kept.files is None:
                parts = self._run.checkpoints.read(kept.folder).parts
                for source, copy in [(kept.folder, folder), *_parts(kept.folder, folder, parts)]:
                    if source != copy and source.exists():
                        source.download(copy.url)
                    checksums.check(copy.url)
            else:
                exports.copy_whole(kept.folder, kept.files, folder)
                if kept not in self._choices(wanted):
                    raise DamagedCheckpointError("it was replaced meanwhile")
            try:
                take(kept, folder.url)
            except UsageError as error:
                error.args = (
                    _OF_A_RESUME.sub("", str(error).replace(folder.url, kept.folder.url)),
                )
                raise

    def _nothing_to_load(self, wanted: int | str, causes: list[str]) -> UsageError:
        steps = {step: f"{step}" for step, _ in self._run.checkpoints.kept()}
        steps |= {one.step: f"{one.step} (the best)" for one in self._best()}
        why = "the run has kept no such step" if self._run.root.is_folder() else "it is no folder"
        hint = " Only a run with keep_best has a best one." * (wanted == "best" and not causes)
        listed = ", ".join(steps[step] for step in sorted(steps)) or "none"
        return NothingToLoadError(
            f"Cannot load step {wanted!r} of {self._run.root.url!r}: {'; '.join(causes) or why}."
            f"{hint} Steps that are kept: {listed}."
        )


def _parts(source: Location, copy: Location, names: list[str]) -> list[tuple[Location, Location]]:
    return [(source.beside(PARTS) / name, copy.beside(PARTS) / name) for name in names]


def _read_step(step: object) -> int | str:
    for read in (values.one_of("last", "best"), values.whole_number(0)):
        with contextlib.suppress(UsageError):
            return read(step)
    raise UsageError(f"step: expected last, best or a whole number from 0, got {shown(step)}.")
