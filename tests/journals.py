"""Checking that a live run knows nothing that its journal does not."""

from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from unittest import mock

from msgspec import Struct

from goppi.core.history import History
from goppi.core.state import State
from goppi.runtime.journal import Journal


def plain(value):
    """Everything that a state holds, as values that can be compared."""
    if isinstance(value, History):
        return value.messages()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if type(value).__module__.startswith("goppi") and hasattr(value, "__dict__"):
        return plain(vars(value))
    return value


@contextmanager
def comparing_with_the_journal():
    """After every commit, the state in memory must equal a fresh fold of what is stored. Gives the commits seen."""
    commit, compared = Journal.commit, []

    async def checked(journal, **options):
        await commit(journal, **options)
        stored = journal.store.load(journal.run_id)
        if len(stored.entries) == journal.state.length:  # Otherwise another task has recorded more in the meantime.
            assert plain(journal.state) == plain(State([*stored.inherited, *stored.entries]))
            compared.append(journal.run_id)

    with mock.patch.object(Journal, "commit", checked):
        yield compared


def scribble(value):
    """Overwrite every list, dict and field that can be reached, as a careless listener might."""
    if isinstance(value, dict):
        for item in value.values():
            scribble(item)
        value.update(dict.fromkeys(value, "scribbled"))
    elif isinstance(value, list):
        for item in value:
            scribble(item)
        value.append("scribbled")
    elif isinstance(value, Struct):
        for name in value.__struct_fields__:
            scribble(getattr(value, name))
            if not value.__struct_config__.frozen:
                setattr(value, name, "scribbled")
    elif is_dataclass(value):
        for field in fields(value):
            scribble(getattr(value, field.name))
