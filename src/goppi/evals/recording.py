"""A run, kept for replay. It is the run's journal: that grows by the turn, and folds into every request."""

from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from goppi.core.entries import CallFinished, Decided, Entry, Setup, SetupChanged, Spawned, Started, decode_setup
from goppi.core.errors import NotFound, SetupError
from goppi.core.values import Content, as_blocks, text_block
from goppi.evals.fields import read_text
from goppi.evals.suite import Case, Result, recording_path
from goppi.store.base import Store

RAN = ("ok", "error", "unknown")  # Today's code gives a call any other outcome by itself.


class Recording(msgspec.Struct, omit_defaults=True):
    journals: dict[str, list[Entry]]  # By run id. The first has the whole conversation.
    setups: dict[str, Setup]
    stored: dict[str, str]  # Large results.
    # The runs that tools and hooks started, each with the id of the call that started it if one did.
    inner: dict[str, str | None] = {}

    @classmethod
    def of(cls, store: Store, run_id: str, inner: dict[str, str | None] | None = None) -> Self:
        recording = cls({}, {}, {}, inner or {})
        for each in (run_id, *recording.inner):
            recording._add(store, each)
        return recording

    def _add(self, store: Store, run_id: str) -> None:
        stored = store.load(run_id)
        self.journals[run_id] = [_impersonal(entry) for entry in stored.inherited + stored.entries]
        for entry in self.journals[run_id]:
            if isinstance(entry, Started | SetupChanged) and entry.setup not in self.setups:
                self.setups[entry.setup] = decode_setup(store.blob(entry.setup))
            elif isinstance(entry, CallFinished) and entry.stored:
                self.stored[entry.stored] = store.blob(entry.stored).decode()
            elif isinstance(entry, Spawned) and entry.call and entry.child not in self.journals:
                with suppress(NotFound):  # Its process ended before it began.
                    self._add(store, entry.child)

    def result(self, outcome: str, content: Content, stored: str | None) -> Result:
        """As the tool gave it, before it was cut to an excerpt."""
        if stored:
            media = [block for block in as_blocks(content) if block["type"] != "text"]
            content = [text_block(self.stored[stored]), *media] if media else self.stored[stored]
        return Result(content, is_error=outcome != "ok", recorded=True)

    def is_whole(self) -> bool:
        entries = [entry for journal in self.journals.values() for entry in journal]
        return (
            bool(entries)
            and self.inner.keys() <= self.journals.keys()
            and all(journal and isinstance(journal[0], Started) for journal in self.journals.values())
            and all(entry.setup in self.setups for entry in entries if isinstance(entry, Started | SetupChanged))
            and all(
                entry.stored in self.stored for entry in entries if isinstance(entry, CallFinished) and entry.stored
            )
        )

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


def _impersonal(entry: Entry) -> Entry:
    """A recording goes into a repository, where paths and approvers' names do not belong."""
    if isinstance(entry, Started):
        return replace(entry, source=None)
    return replace(entry, by="") if isinstance(entry, Decided) else entry


def load_recording(case: Case) -> Recording:
    """A file comes before the case's own `recording`, since `--record` writes only files."""
    path: Path = recording_path(case.source.file, case.name)
    inline = None if path.exists() else case.recording
    if not (inline or path.exists()):
        raise case.source.error(f"the case {case.name!r} has no recording to replay; make one with --record")
    try:
        recording = msgspec.json.decode(inline.text() if inline else read_text(path), type=Recording)
        if not recording.is_whole():
            raise msgspec.ValidationError("a part of it is missing")
    except (msgspec.DecodeError, RecursionError) as error:
        problem = f"the recording is damaged ({error}); make it again with --record"
        raise inline.error(problem) if inline else SetupError(f"{path}: {problem}.") from None
    return recording
