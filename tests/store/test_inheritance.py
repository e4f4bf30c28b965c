"""A cached fold is equal to the fold of the journals."""

import pytest

from goppi import NotFound, tool
from goppi.core.state import State
from goppi.store import tables
from goppi.store.locations import open_store
from goppi.testing import call


@tool
def note(text: str) -> str:
    return f"Noted: {text}"


def talk(scripted, words):
    agent, model = scripted([step for word in words for step in (call("note", text=word), word)], tools=[note])
    last = None
    for number, word in enumerate(words):
        last = agent.run(word, after=last, run_id=f"r{number}")
    return agent, model


@pytest.mark.parametrize("most_bytes", [0, 12_000, tables.FOLD_CACHE_BYTES])
def test_each_run_of_a_conversation_folds_as_its_journals_do_whatever_is_cached(scripted, monkeypatch, most_bytes):
    monkeypatch.setattr(tables, "FOLD_CACHE_BYTES", most_bytes)
    _kept_open = talk(scripted, ["하나", "two", "three", "four", "five"])
    for number in (4, 1, 3, 3, 0, 2, 4):
        stored = open_store().load(f"r{number}")
        cached, whole = stored.state(), State(stored.inherited + stored.entries)
        assert cached.conversation.history.messages() == whole.conversation.history.messages()
        assert (cached.snapshot(), cached.repeats.effects) == (whole.snapshot(), whole.repeats.effects)
        assert sum(map(len, stored.inheritance._folds.values())) == stored.inheritance._bytes <= most_bytes


def test_the_next_message_folds_only_the_last_two_runs(scripted, monkeypatch):
    _kept_open = talk(scripted, list("abcdef"))
    applied, apply, stored = [], State.apply, open_store().load("r5")
    monkeypatch.setattr(State, "apply", lambda state, entry: (applied.append(entry), apply(state, entry)))
    stored.state()
    assert applied == open_store().entries("r4") + stored.entries


def test_nothing_of_a_pruned_conversation_reaches_one_with_the_same_ids(scripted):
    agent, _ = talk(scripted, ["secret", "b", "c"])
    open_store().prune(run_ids=["r0", "r1", "r2"])
    with pytest.raises(NotFound):
        agent.run("d", after="r2")
    _, model = talk(scripted, ["a", "b", "c"])
    assert "secret" not in str(model.requests[-1].messages)
