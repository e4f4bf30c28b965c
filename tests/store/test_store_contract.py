"""What every store promises, through the `Store` protocol alone."""

import time

import pytest
from handwritten import DECISION, WrittenRun, fenced_token, listed

from goppi import Conflict, NotFound
from goppi.core.entries import Base, Cancelled, Resumed
from goppi.core.values import encode
from goppi.store.base import CANCEL, RunRow, Totals

ODD_IDS = ["a%", "a_", "a*", "A", "it's", '"; DROP TABLE runs; --', "../up", "주문 1", "a\\", "007", "7", "😀", " "]


def test_entries_come_back_in_order_and_apart_from_other_runs(store):
    runs = [WrittenRun(store, run_id) for run_id in "abc"]
    for at in range(30):
        runs[at % 3].add(Resumed(at=at), Resumed(at=at, limits={"turns": at}), durable=at % 2 == 0)
    assert [store.load(run.id).entries for run in runs] == [run.entries for run in runs]


@pytest.mark.parametrize("wrong", [{"seq": 0}, {"seq": 1}, {"seq": 3}, {"token": "other"}, {"run_id": "none"}])
def test_a_refused_append_changes_nothing_and_spares_its_batch(store, wrong):
    run, other = WrittenRun(store), WrittenRun(store, "other")
    run.add()
    totals = Totals(status="done", reason=None, turns=1, cost=1, due_at=None)
    refused = run.next(**wrong, totals=totals, releases=True, blobs={"d": b"x"})
    results = store.append([refused, other.next()])
    assert isinstance(results[0], Conflict) and results[1] is False
    assert store.load("run").entries == run.entries and len(store.load("other").entries) == 2
    assert listed(store, status="running") == ["other", "run"]
    with pytest.raises(NotFound):
        store.blob("d")


def test_appends_of_one_run_can_share_a_batch(store):
    run = WrittenRun(store)
    assert store.append([run.next(Resumed(at=2)), run.next(Resumed(at=3), seq=2)]) == [False, False]
    assert [entry.at for entry in store.load("run").entries] == [1, 2, 3]


def test_append_now_is_fenced_too_and_never_takes_a_durable_write(store):
    run = WrittenRun(store)
    assert store.append_now([run.next(durable=True)]) is None
    for append, refused in [(run.next(token="other"), True), (run.next(), False), (run.next(), True)]:
        (result,) = store.append_now([append]) or store.append([append])
        assert isinstance(result, Conflict) == refused
    assert len(store.load("run").entries) == 2


def test_a_run_is_created_once(store):
    first = WrittenRun(store, agent="first")
    with pytest.raises(Conflict):
        WrittenRun(store, agent="second")
    assert store.load("run").entries == first.entries


def test_a_live_holder_cannot_be_displaced_or_released_by_another(store):
    run, rival = WrittenRun(store), store.new_token()
    store.release("run", rival)
    with pytest.raises(Conflict, match="being advanced"):
        store.claim("run", rival)
    assert store.load("run").is_claimed
    assert run.add() is False


@pytest.mark.parametrize("how", ["dropped", "released", "ended"])
def test_a_former_holder_is_fenced_out(store, how):
    run, heir = WrittenRun(store), store.new_token()
    if how == "dropped":
        store.drop_token(run.token)
    elif how == "released":
        store.release("run", run.token)
    else:
        run.end("waiting")
    assert not store.load("run").is_claimed
    store.claim("run", heir)
    with pytest.raises(Conflict):
        run.add()
    run.add(token=heir)
    assert store.load("run").entries == run.entries


def test_a_claim_that_arrives_after_its_token_was_dropped_is_refused(store):
    WrittenRun(store).end("waiting")
    store.drop_token(token := store.new_token())
    with pytest.raises(Conflict):
        store.claim("run", token)


def test_a_message_counts_once_even_after_it_was_taken(store):
    run, other = WrittenRun(store), WrittenRun(store, "other")
    for key in "ba":
        store.post("run", key, DECISION)
    store.post("other", "b", DECISION)
    assert list(store.inbox("run").items()) == [("b", DECISION), ("a", DECISION)]
    with pytest.raises(Conflict):
        run.add(DECISION, taken=["a"], seq=9)
    run.add(DECISION, taken=["b"])
    for key in "ab":
        with pytest.raises(Conflict, match="already"):
            store.post("run", key, Cancelled(at=1, by="late"))
    assert store.inbox("run") == store.load("run").inbox == {"a": DECISION}
    assert store.inbox(other.id) == {"b": DECISION}


def test_an_append_tells_of_a_cancel_until_that_very_cancel_is_taken(store):
    run, other, cancel = WrittenRun(store), WrittenRun(store, "other"), Cancelled(at=4, by="operator")
    store.post("run", "approval_key", DECISION)
    assert run.add() is False and store.cancelled_runs() == []
    for number in "12":
        store.post("run", f"{CANCEL}-{number}", cancel)
    assert store.cancelled_runs() == ["run"] and other.add() is False
    assert run.add(DECISION, taken=["approval_key"]) is True
    assert run.add(cancel, taken=[f"{CANCEL}-1"]) is True
    assert run.add(cancel, taken=[f"{CANCEL}-2"]) is False
    assert store.cancelled_runs() == []


def test_a_run_inherits_only_what_its_bases_had_when_it_began(store):
    first = WrittenRun(store, "first")
    first.add()
    second = WrittenRun(store, "second", base=Base(run_id="first", length=2))
    first.add()
    second.add()
    third = WrittenRun(store, "third", base=Base(run_id="second", length=1))
    stored = store.load("third")
    assert (stored.inherited, stored.entries) == (first.entries[:2] + second.entries[:1], third.entries)
    with pytest.raises(Conflict):
        WrittenRun(store, "orphan", base=Base(run_id="gone", length=1))


def test_the_list_is_newest_first_and_filtered_across_pages(store):
    for number in range(450):
        WrittenRun(store, str(number), agent="ab"[number % 2]).end("failed" if number % 3 else "done")
    assert listed(store) == [str(number) for number in range(449, -1, -1)]
    assert listed(store, agent="a", status="done") == [str(number) for number in range(444, -1, -6)]
    assert next(store.runs()) == RunRow(
        id="449",
        agent="b",
        model="model",
        status="failed",
        reason=None,
        turns=2,
        cost=0.25,
        started_at=1,
        updated_at=3,
        prompt="Hi",
        kind="agent",
        parent=None,
        owner=None,
    )
    assert listed(store, agent="\udc80") == []


def test_a_run_whose_holder_is_gone_is_listed_as_interrupted(store):
    WrittenRun(store, "live")
    store.drop_token(WrittenRun(store, "dead").token)
    assert listed(store, status="running") == ["live"]
    assert [(run.id, run.reason) for run in store.runs(status="stopped")] == [("dead", "interrupted")]


def test_a_run_that_ends_while_the_list_is_read_is_not_called_interrupted(store):
    older, _ = WrittenRun(store, "older"), WrittenRun(store, "newer")
    runs = store.runs()
    next(runs)
    store.drop_token(older.end().token)
    assert next(runs).status in ("running", "done")


def test_a_prefix_is_plain_text_and_a_whole_id_wins(store):
    for run_id in [*ODD_IDS, "abc", "abcd"]:
        WrittenRun(store, run_id)
    assert [store.resolve(run_id) for run_id in ODD_IDS] == ODD_IDS
    assert (store.resolve("abc"), store.resolve("주"), store.resolve("0")) == ("abc", "주문 1", "007")
    with pytest.raises(NotFound, match="Several"):
        store.resolve("ab")
    for prefix in ["%", "_", "AB", "abcde"]:
        with pytest.raises(NotFound, match="no run"):
            store.resolve(prefix)


@pytest.mark.parametrize(
    "run_id", ["none", "", "7\0", "\udc80", "a\nb", "x" * 1000, 7, None], ids=lambda v: ascii(v)[:9]
)
def test_a_missing_or_impossible_id_is_not_found_in_one_line(store, run_id):
    WrittenRun(store, "7")
    for action in [
        store.load,
        store.inbox,
        store.resolve,
        lambda run_id: store.claim(run_id, store.new_token()),
        lambda run_id: store.post(run_id, "key", DECISION),
        lambda run_id: store.prune(run_ids=[run_id]),
    ]:
        with pytest.raises(NotFound, match="There is no run") as caught:
            action(run_id)
        assert str(caught.value).isprintable() and len(str(caught.value)) < 500


def test_prune_deletes_just_the_run_that_is_named(store):
    for run_id in ODD_IDS:
        WrittenRun(store, run_id).end()
    for position, run_id in enumerate(ODD_IDS):
        assert store.prune(run_ids=[run_id]) == [run_id]
        assert listed(store) == ODD_IDS[:position:-1]
    assert store.prune() == []


def test_prune_by_id_is_all_or_nothing(store):
    WrittenRun(store, "plain").end()
    WrittenRun(store, "base").end()
    WrittenRun(store, "heir", base=Base(run_id="base", length=2)).end()
    WrittenRun(store, "live")
    for culprit, error, why in [("base", Conflict, "heir"), ("live", Conflict, "running"), ("no", NotFound, "no run")]:
        with pytest.raises(error, match=why):
            store.prune(run_ids=["plain", culprit])
    assert sorted(store.prune(run_ids=["base", "heir"])) == ["base", "heir"]
    assert listed(store) == ["live", "plain"]


def test_prune_by_age_keeps_what_is_recent_running_waiting_or_built_on(store):
    WrittenRun(store, "old").end()
    WrittenRun(store, "old heir", base=Base(run_id="old", length=2)).end("failed")
    store.drop_token(WrittenRun(store, "crashed").token)
    WrittenRun(store, "root").end()
    WrittenRun(store, "middle", base=Base(run_id="root", length=2)).end()
    WrittenRun(store, "recent", base=Base(run_id="middle", length=2)).end(at=100)
    WrittenRun(store, "waiting").end("waiting")
    WrittenRun(store, "running")
    assert sorted(store.prune(before=100)) == ["crashed", "old", "old heir"]
    assert listed(store) == ["running", "waiting", "recent", "middle", "root"]
    assert len(store.load("recent").inherited) == 4


def test_a_blob_lasts_as_long_as_a_run_that_uses_it(store):
    for run_id in "ab":
        WrittenRun(store, run_id, blobs={"digest": b"\0\xff"}).end()
    store.prune(run_ids=["a"])
    assert store.blob("digest") == b"\0\xff"
    store.prune(run_ids=["b"])
    with pytest.raises(NotFound):
        store.blob("digest")


@pytest.mark.parametrize("next_id", ["run", "another"])
def test_a_run_in_the_place_of_a_pruned_one_inherits_nothing(store, next_id):
    old = WrittenRun(store)
    store.post("run", "taken", DECISION)
    store.post("run", f"{CANCEL}-1", Cancelled(at=1, by="operator"))
    old.end(taken=["taken"])
    store.prune(run_ids=["run"])
    new = WrittenRun(store, next_id)
    with pytest.raises(Conflict):
        old.add(seq=1)
    assert new.add() is False
    store.post(next_id, "taken", DECISION)
    stored = store.load(next_id)
    assert (stored.entries, stored.inbox) == (new.entries, {"taken": DECISION})


def test_entries_are_read_from_a_position_on(store):
    run, _ = WrittenRun(store), WrittenRun(store, "next")
    run.add(Resumed(at=2), Resumed(at=3))
    assert [store.entries("run", start) for start in (0, 2, 3, 2**70)] == [run.entries, run.entries[2:], [], []]
    assert [store.entries("run", 0, end) for end in (0, 1, 2**70)] == [[], run.entries[:1], run.entries]


def test_any_text_is_kept_and_told_apart(store):
    names = ["a\0", "a\uffff0", "a\ufffd", "a", "", "'%s?$1"]
    runs = [WrittenRun(store, f"{n}", agent=name, owner=name, prompt=name).end() for n, name in enumerate(names)]
    for run, name in zip(runs, names, strict=True):
        assert [(found.agent, found.owner, found.prompt) for found in store.runs(owner=name)] == [(name, name, name)]
        assert listed(store, agent=name) == [run.id] and store.load(run.id).entries == run.entries


def test_the_list_by_owner_with_children_and_from_a_run_on(store):
    for number in range(12):
        facts = {"owner": [None, "kim", "lee"][number % 3], "parent": "0" if number > 8 else None}
        WrittenRun(store, str(number), agent="ab"[number % 2], **facts).end(["done", "waiting"][number // 6])
    assert listed(store, owner="kim") == ["7", "4", "1"]
    assert listed(store, owner="kim", children=True) == ["10", "7", "4", "1"]
    assert listed(store, owner="kim", agent="b", status="done") == ["1"]
    assert listed(store, owner="kim", before="7") == ["4", "1"]
    assert listed(store, children=True, before="10", status="waiting") == ["9", "8", "7", "6"]
    assert listed(store, before="0") == listed(store, status="' OR 1 = 1") == []
    with pytest.raises(NotFound):
        listed(store, before="none")


def test_a_higher_fence_takes_a_run_from_a_live_holder_who_cannot_take_it_back(store):
    run = WrittenRun(store).end("waiting")
    first, second = fenced_token(store, 2**60, 9), fenced_token(store, 2**60, 10)
    store.claim("run", first)
    store.claim("run", second)
    with pytest.raises(Conflict, match="no longer the holder"):
        run.add(token=first)
    for rival in (first, fenced_token(store, 2**60, 10), fenced_token(store, 7, 99), store.new_token()):
        with pytest.raises(Conflict, match="being advanced"):
            store.claim("run", rival)
    store.release("run", first)
    run.end("waiting", token=second)
    store.claim("run", first)


def test_no_fence_displaces_a_holder_that_has_none(store):
    WrittenRun(store)
    with pytest.raises(Conflict, match="being advanced"):
        store.claim("run", fenced_token(store, 99, 99))


def test_due_runs_are_the_roots_that_can_go_on(store):
    WrittenRun(store, "live")
    store.drop_token(WrittenRun(store, "crashed", agent="a").token)
    store.drop_token(WrittenRun(store, "crashed child", parent="crashed").token)
    WrittenRun(store, "interrupted", agent="b").end("stopped", reason="interrupted")
    WrittenRun(store, "capped").end("stopped", reason="usd")
    for run_id, parent in [("undecided", None), ("decided", None), ("top", None), ("mid", "top"), ("low", "mid")]:
        WrittenRun(store, run_id, agent="c", parent=parent).end("waiting")
    WrittenRun(store, "left behind", parent="capped").end("waiting")
    for run_id in ("decided", "low", "left behind", "capped"):
        store.post(run_id, "key", DECISION)
    assert store.due_runs() == [("crashed", "a"), ("interrupted", "b"), ("decided", "c"), ("top", "c")]
    due = {run_id for run_id in listed(store, children=True) if store.is_due(run_id)}
    assert due == {"live", "crashed", "crashed child", "interrupted", "decided", "top", "mid", "low", "left behind"}
    assert not store.is_due("none") and not store.is_due("\udc80")


def test_only_a_waiting_child_makes_its_parent_due(store):
    WrittenRun(store, "top").end("waiting")
    WrittenRun(store, "interrupted", parent="top").end("stopped", reason="interrupted")
    WrittenRun(store, "low", parent="interrupted").end("waiting")
    for run_id in ("interrupted", "low"):
        store.post(run_id, "key", DECISION)
    assert store.due_runs() == [] and not store.is_due("top")


def test_a_run_that_waits_until_a_time_is_due_from_then_on_and_so_are_those_above_it(store):
    past, future = time.time() - 60, time.time() + 3600
    WrittenRun(store, "late").end("waiting", due_at=past)
    early = WrittenRun(store, "early").end("waiting", due_at=future)
    WrittenRun(store, "top").end("waiting")
    WrittenRun(store, "low", parent="top").end("waiting", due_at=past)
    assert store.due_runs() == [("late", "agent"), ("top", "agent")]
    assert [store.is_due(run_id) for run_id in ("late", "early", "top", "low")] == [True, False, True, True]
    store.claim("early", early.token)
    early.end("waiting", due_at=past)
    assert store.is_due("early")


def test_an_ending_stays_in_the_outbox_until_it_is_removed_or_its_run_is_pruned(store):
    WrittenRun(store, "silent").end()
    WrittenRun(store, "child", parent="silent").end(announces=True)
    WrittenRun(store, "other", agent="other").end(announces=True)
    WrittenRun(store, "later").end(at=9, announces=True)
    run = WrittenRun(store).end("waiting", announces=True)
    assert isinstance(store.append([run.next(releases=True, announces=True)])[0], Conflict)

    def take(now, limit=9):
        return store.outbox.take(["agent", "idle"], limit, now, now + 10)

    assert take(2) == take(9, 0) == []
    first = take(9, 1)
    assert (first, take(9), take(18)) == ([("run", 1, 1)], [("later", 1, 1)], [])
    again = take(19)
    assert again == [("later", 1, 2), ("run", 1, 2)]
    store.outbox.put_off(first[0], 1000)  # This has no effect, because the row has been taken again.
    store.outbox.put_off(again[0], 1000)
    assert take(29) == [("run", 1, 3)]
    store.outbox.remove(first[0])
    assert take(1000) == [("later", 1, 3)]
    store.prune(run_ids=["later", "other"])
    assert store.database.query("SELECT * FROM outbox") == []


def tree(store, root, *, at=3, **facts):
    WrittenRun(store, root, **facts).end()
    WrittenRun(store, f"{root}.a", parent=root).end()
    WrittenRun(store, f"{root}.a.b", parent=f"{root}.a").end(at=at)


def test_a_prefix_names_a_run_in_spite_of_its_children(store):
    tree(store, "run1")
    WrittenRun(store, "s")
    assert (store.resolve("ru"), store.resolve("run1.")) == ("run1", "run1.a")
    for rival in ("run2", "run10", "run1-b"):
        WrittenRun(store, rival).end()
        with pytest.raises(NotFound, match="Several"):
            store.resolve("ru")
        store.prune(run_ids=[rival])


def test_a_tree_is_pruned_whole_or_not_at_all(store):
    for root in "xyz":
        tree(store, root)
    with pytest.raises(Conflict, match="part of run x; prune that"):
        store.prune(run_ids=["x.a", "y"])
    assert store.prune(run_ids=["x"]) == ["x", "x.a", "x.a.b"]
    assert sorted(store.prune(run_ids=["y.a.b", "y", "y"])) == ["y", "y.a", "y.a.b"]
    WrittenRun(store, "z.live", parent="z.a")
    for named in (["z"], ["z.a"]):
        with pytest.raises(Conflict, match="Run z was not deleted: it is running"):
            store.prune(run_ids=named, before=100)
    assert store.prune(before=100) == [] and len(listed(store, children=True)) == 4


def test_a_tree_stays_for_a_recent_child_or_an_heir_of_any_part(store):
    tree(store, "free")
    tree(store, "recent", at=100)
    tree(store, "first")
    tree(store, "second", base=Base(run_id="first.a.b", length=2))
    WrittenRun(store, "heir", base=Base(run_id="second.a", length=2)).end(at=100)
    assert store.prune(before=100) == ["free", "free.a", "free.a.b"]
    with pytest.raises(Conflict, match="run heir builds on it"):
        store.prune(run_ids=["first", "second"])
    assert len(store.prune(run_ids=["heir"], before=100)) == 7
    assert listed(store) == ["recent"]


def test_the_size_of_a_run_includes_what_it_builds_on_until_that_is_enough(store):
    runs = [WrittenRun(store, "first", prompt="가" * 100).end()]
    runs += [
        WrittenRun(store, run_id, base=Base(run_id=base, length=2)).end()
        for run_id, base in [("next", "first"), ("last", "next")]
    ]
    first, following, last = (sum(len(encode(entry)) for entry in run.entries) for run in runs)
    assert store.size("first", 10**6) == first
    assert store.size("last", 10**6) == first + following + last
    assert store.size("last", last) == following + last
    assert store.size("missing", 10**6) == 0
