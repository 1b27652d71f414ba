"""A directory of checkpoints: naming, commits, the `last` and `best` links, and pruning."""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from core_runner._checkpoint.storage import archive
from core_runner._checkpoint.storage.ownership import (
    FileInfo,
    FileKind,
    RunIdentity,
    append_identity,
    inspect_file,
    select_identity,
)
from core_runner._utils.locations import redact_text

LAST, BEST, BEST_WEIGHTS = "last", "best", "model.best.pth"
_LINK_BYTES = 99
_NUMBERED = re.compile(r"(\d+)-step-(\d+)\.(pt|shards)")
_SHARD_FILE = re.compile(r"\.?(rank|scored)-\d+\.pt(\.partial)?|\.[0-9a-f]{32}\.partial")


def format_checkpoint_name(number: int, step: int) -> str:
    return f"{number:06d}-step-{step}.pt"


def _get_shard_directory(name: str) -> str:
    """Return the directory that holds the shard files of the checkpoint `name`."""
    return name.removesuffix(".pt") + ".shards"


def format_shard_name(name: str, part: str, rank: int) -> str:
    return f"{_get_shard_directory(name)}/{part}-{rank}.pt"


def parse_sequence_number(name: str) -> int:
    """Return the number of a checkpoint or a shard directory, or 0 for any other name."""
    match = _NUMBERED.fullmatch(name)
    return int(match[1]) if match else 0


def inspect_content(file: BinaryIO) -> FileInfo:
    """As `inspect_file`, but also recognize a link that was made at a URL."""
    text = file.read(_LINK_BYTES).decode("ascii", "replace")
    if parse_sequence_number(text):
        return FileInfo(FileKind.LINK, link_target=text)
    file.seek(0)
    return inspect_file(file)


@dataclass(frozen=True, slots=True)
class ResumeSource:
    """The checkpoints that `resume` refers to, newest first. Empty if "auto" found none."""

    store: "CheckpointStore"
    names: Sequence[str]


class CheckpointStore(ABC):
    """A numbered file is a checkpoint, and `last` and `best` are links to one.

    Only files that `identity` owns are replaced or deleted.
    """

    def __init__(self) -> None:
        self.corrupt_names: set[str] = set()  # Pruned first.
        self.identity = RunIdentity.create()  # `claim` replaces it when a run continues.
        self.continues_run = False  # Set by `claim`. False for a new run and for a fork.
        self.is_rewind = False  # Set by `claim`, if the run does not load the newest checkpoint.
        self._file_infos: dict[str, FileInfo] = {}  # A cache of `inspect`.

    @abstractmethod
    def get_location(self, name: str = "") -> Path | str:
        """Return the path or URL of the file `name`, or of the directory."""

    @abstractmethod
    def list_names(self, subdirectory: str = "") -> list[str]:
        """List the directory, or a `subdirectory` that is not a symbolic link."""

    @abstractmethod
    def inspect(self, name: str) -> FileInfo:
        """Classify a file by its content. A directory or a missing file is `UNKNOWN`."""

    @abstractmethod
    def put(self, name: str, write_file: Callable[[Path], object]) -> None:
        """Atomically and durably store, as `name`, the local file that `write_file` creates."""

    @abstractmethod
    def fetch(self, name: str) -> AbstractContextManager[Path]:
        """Provide a local path of the file `name` inside the block."""

    @abstractmethod
    def link(self, name: str, alias: str) -> None: ...

    @abstractmethod
    def is_link(self, alias: str, name: str) -> bool: ...

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it exists."""

    @abstractmethod
    def delete_from(self, subdirectory: str, names: Sequence[str]) -> None:
        """Remove the files `names` from `subdirectory`, and then `subdirectory` if it is empty."""

    @abstractmethod
    def claim(self, source: ResumeSource | None) -> AbstractContextManager[int]:
        """Make this run the directory's only writer, and yield its first sequence number.

        `source` is None if the run does not resume.
        """

    @abstractmethod
    def require_claim(self) -> None:
        """Raise `TakenOverError` if a later run has claimed the directory."""

    def list_checkpoints(self) -> list[str]:
        """List committed checkpoints, newest first, or the links if no numbered file exists."""
        names = self.list_names()
        return _sort_newest_first(names) or [alias for alias in (LAST, BEST) if alias in names]

    def may_have_partial_upload(self) -> bool:
        """Return whether a corrupt file can be a first checkpoint that was never committed."""
        return False

    def write(self, name: str, value: Any) -> None:
        def save(path: Path) -> None:
            archive.save(value, path)
            append_identity(path, self.identity)

        try:
            self.put(name, save)
        except OSError as error:
            message = (
                f"failed to write checkpoint {self.get_location(name)}: {error}; "
                "previous checkpoints are intact"
            )
            raise OSError(redact_text(message)) from error
        if parse_sequence_number(name):  # So that `prune` need not read the file.
            self._file_infos[name] = FileInfo(FileKind.CHECKPOINT, writer=self.identity)

    @contextmanager
    def fetch_link_target(self, name: str) -> Iterator[Path]:
        """As `fetch`, but resolve a remote link, which is a file that holds a name."""
        with ExitStack() as fetched:
            path = fetched.enter_context(self.fetch(name))
            if path.stat().st_size <= _LINK_BYTES:
                target = path.read_text("ascii", "replace")
                path = (
                    fetched.enter_context(self.fetch(target))
                    if parse_sequence_number(target)
                    else path
                )
            yield path

    def copy_to(self, store: "CheckpointStore", name: str, new_name: str | None = None) -> None:
        with self.fetch_link_target(name) as source:
            store.put(new_name or name, partial(_link_or_copy, source))

    def import_checkpoint(self, source: "CheckpointStore", name: str, new_name: str) -> None:
        """Copy the checkpoint `name` of `source` to `new_name`, and make it this run's."""
        if new_name in self.list_names() and not self._is_owned(new_name):
            raise self._create_conflict_error([new_name])
        source.copy_to(self, name, new_name)
        self._file_infos[new_name] = self.inspect(new_name)
        self.identity = self.identity.inherit([self._file_infos[new_name]])

    def commit(self, name: str, checkpoint: dict[str, Any]) -> None:
        """Write `checkpoint` as `name`, and point `last` to it."""
        self.require_claim()
        self.write(name, checkpoint)
        try:
            self.require_claim()  # Another run may have claimed the store during the write.
        except TakenOverError:
            self.delete(name)
            raise
        self.link(name, LAST)

    def publish_best(self, name: str, weights: Any) -> None:
        """Point `best` to `name`, and write `weights`, which are None for a sharded model."""
        if weights is None:
            self.delete(BEST_WEIGHTS)
        else:
            self.write(BEST_WEIGHTS, weights)
        self.require_claim()  # Another run may have claimed the store during the write.
        self.link(name, BEST)  # Last, because `is_published` relies on it.

    def is_published(self, name: str) -> bool:
        """Return whether `publish_best` has completed for `name`."""
        names = self.list_names()
        has_weights = BEST_WEIGHTS in names or _get_shard_directory(name) in names
        return has_weights and name in names and self.is_link(BEST, name)

    def prune(
        self, keep_count: int, *, newest: str, best: str | None, retained: Iterable[str]
    ) -> None:
        """Delete this run's checkpoints except `best`, `retained` and the newest `keep_count`.

        The newest ones are chosen from distinct steps where possible.
        """
        names = [
            name
            for name in self.list_names()
            if 0 < parse_sequence_number(name) <= parse_sequence_number(newest)
        ]
        owned = [
            name for name in _sort_newest_first(names) if name == newest or self._is_owned(name)
        ]
        intact = [name for name in owned if name not in self.corrupt_names]
        steps = [name.partition("-")[2] for name in intact]
        duplicates = {
            name for name, a, b in zip(intact[1:], steps, steps[1:], strict=False) if a == b
        }
        kept = {*sorted(intact, key=duplicates.__contains__)[:keep_count], *retained}
        # Until this run has a best result, keep the target of the existing `best` link.
        kept |= {best} if best else {x for x in set(intact) - kept if self.is_link(BEST, x)}
        for name in reversed(owned):
            if name not in kept:
                self.delete(name)
                self._file_infos.pop(name, None)
                if _get_shard_directory(name) in names:
                    self._delete_shards(_get_shard_directory(name), verify=False)
        for name in set(names) - set(map(_get_shard_directory, _sort_newest_first(names))):
            if name.endswith(".shards"):  # Its checkpoint was never committed.
                self._delete_shards(name, verify=True)

    def _delete_shards(self, directory: str, *, verify: bool) -> None:
        """With `verify`, a file must be a shard by its content as well as by its name."""
        names = list(filter(_SHARD_FILE.fullmatch, self.list_names(directory)))
        if verify:
            kinds = (FileKind.SHARD, FileKind.TRUNCATED)
            names = [name for name in names if self.inspect(f"{directory}/{name}").kind in kinds]
        self.delete_from(directory, names)

    def _is_owned(self, name: str) -> bool:
        if name not in self._file_infos:
            self._file_infos[name] = self.inspect(name)
        return self.identity.may_replace(self._file_infos[name])

    def _resolve_identity(self, source: ResumeSource | None) -> None:
        """Set `identity`, or raise `FileExistsError` if the run would replace another's files."""
        names = self.list_names()
        if source is None and (self.list_checkpoints() or BEST_WEIGHTS in names):
            raise FileExistsError(
                f"{redact_text(self.get_location())} holds checkpoints; pass "
                'resume="auto" to continue '
                "from them, or use another logdir"
            )
        self._file_infos = {name: self.inspect(name) for name in _sort_newest_first(names)}
        files = {name: x for name, x in self._file_infos.items() if x.kind != FileKind.UNKNOWN}
        for name in (x for x in (LAST, BEST, BEST_WEIGHTS) if x in names):
            files[name] = self.inspect(name)
            # Damage to a checkpoint also affects its hard links.
            if files[name].digest is None and any(self.is_link(name, x) for x in self._file_infos):
                files[name] = FileInfo(FileKind.LINK)

        if source is not None:
            if (resumed := _inspect_first_readable(source)) is not None:
                self._adopt_identity(source.store, resumed, files)
            elif source.names and not source.store.may_have_partial_upload():
                return  # Loading fails before anything is written, with a more specific error.
        if conflicts := [x for x, file in files.items() if not self.identity.may_replace(file)]:
            error = self._create_conflict_error(conflicts)
            if source is not None and source.store is not self and self.list_checkpoints():
                raise FileExistsError(f'{error}. To continue the run in it, pass resume="auto"')
            raise error

    def _adopt_identity(
        self, source: "CheckpointStore", resumed: FileInfo, files: Mapping[str, FileInfo]
    ) -> None:
        """Set `identity`, `continues_run` and `is_rewind` for a resume from `resumed`."""
        is_same_directory = source.get_location() == self.get_location()
        if not is_same_directory and _has_only_imported_files(files, source, resumed):
            self.identity = self.identity.inherit([resumed, *files.values()])
            return
        weights = files.get(BEST_WEIGHTS) if BEST in files else None
        self.identity = select_identity(
            resumed, list(files.values()), last=files.get(LAST), weights=weights
        )
        writer = resumed.writer
        self.continues_run = writer.run_id == self.identity.run_id if writer else is_same_directory
        self.is_rewind = resumed != next((x for x in files.values() if x.digest), resumed)

    def _create_conflict_error(self, names: Sequence[str]) -> FileExistsError:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        return FileExistsError(
            f"{redact_text(self.get_location())} holds {', '.join(names[:3])}{more}, "
            "which this run "
            "did not write and could overwrite; use another logdir, or move those files"
        )

    def _get_highest_number(self) -> int:
        return max(map(parse_sequence_number, self.list_names()), default=0)


class TakenOverError(RuntimeError):
    """A later run has claimed the directory. `args` holds only its location, for pickling."""

    def __str__(self) -> str:
        return f"a later run has taken over {self.args[0]}, so this one stops without saving"


def _inspect_first_readable(source: ResumeSource) -> FileInfo | None:
    store = source.store
    for name in source.names:
        with suppress(ValueError):  # fsspec cannot seek in the file.
            file = store.inspect(name)
            file = file if file.link_target is None else store.inspect(file.link_target)
            if file.digest is not None:
                return file
        # An HTTP server without range requests can only send the whole file.
        with (
            suppress(FileNotFoundError),
            store.fetch_link_target(name) as path,
            path.open("rb") as content,
        ):
            if (file := inspect_file(content)).digest is not None:
                return file
    return None


def _has_only_imported_files(
    files: Mapping[str, FileInfo], source: CheckpointStore, resumed: FileInfo
) -> bool:
    """Return whether `files` are only a copy of a checkpoint of `source`, and its `best` link.

    A fork leaves those if it is killed before it has written a file with its own identity.
    """
    names = [name for name, file in files.items() if file.digest is not None and name != BEST]
    if len(names) != 1 or LAST in files:
        return False
    originals = (_inspect_first_readable(ResumeSource(source, [x])) for x in (*names, BEST))
    imported = files[names[0]]
    has_other_best = BEST in files and files[BEST].digest is not None and files[BEST] != imported
    return not has_other_best and (imported == resumed or imported in originals)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or one without hard links.
        shutil.copyfile(source, target)


def _sort_newest_first(names: Iterable[str]) -> list[str]:
    files = [name for name in names if parse_sequence_number(name) and name.endswith(".pt")]
    return sorted(files, key=parse_sequence_number, reverse=True)
