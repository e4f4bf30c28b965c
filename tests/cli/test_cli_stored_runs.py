"""The commands that list, decide, audit and delete stored runs."""

import csv
import io
import re
from pathlib import Path

import pytest
from goppi_shell import assert_one_line
from helpdesk import results
from rich.cells import cell_len

from goppi.testing import Fault, call

HOSTILE = "[bold]a[/nope] :smile: \x1b[2J\x9b\x07\r\u202e\u200f\u2066z"


def test_an_approval_is_recorded_counts_once_and_runs_on_resume(goppi):
    goppi.serve([call("refund", to="김"), "Done."])
    waiting = goppi("run", "shop.py", "Hi", "--store", "my runs.db")
    approve = waiting.suggested("approve")
    approved = goppi(*approve, "--by", "lead", "--reason", "checked")
    assert 'Approved: refund {"to":"김"}' in approved.out
    assert_one_line(goppi(*approve), 1, "already approved by lead")
    assert goppi.effects == []
    assert (goppi(*approved.suggested("resume")).code, goppi.effects) == (0, ["refund 김"])
    (row,) = goppi("audit", "--json", "--store", "my runs.db").json
    assert [row[key] for key in ("decision", "decided_by", "reason", "outcome")] == [
        "approved",
        "lead",
        "checked",
        "ok",
    ]


def test_each_of_several_calls_is_decided_by_id_and_a_denials_reason_reaches_the_model(goppi):
    model = goppi.serve([[call("refund", to="A"), call("refund", to="B")], "Done."])
    first, second = goppi("run", "shop.py", "Hi", "--run-id", "a", "--json").json["pending"]
    assert_one_line(goppi("approve", "a"), 2, first["id"], second["id"])
    assert_one_line(goppi("approve", "a", "toolu_x"), 2, "no call")
    assert_one_line(goppi("settle", "a", first["id"], "--result", "x"), 1, "approve or deny")
    assert "1 more call to decide" in goppi("deny", "a", first["id"], "--reason", "한도 초과").out
    goppi("approve", "a")
    assert_one_line(goppi("deny", "a"), 1, "no call that waits")
    assert (goppi("resume", "a").code, goppi.effects) == (0, ["refund B"])
    assert "한도 초과" in results(model.requests[1])[0]


def test_a_waiting_run_can_be_cancelled_and_a_done_one_is_left(goppi):
    goppi.serve([call("refund", to="A"), "Done."])
    goppi("run", "shop.py", "Hi", "--run-id", "a")
    goppi("run", "Hi", "--run-id", "b")
    assert re.match("a is stopped.*lead", goppi("cancel", "a", "--by", "lead").out)
    assert goppi("cancel", "b").out == "b is done.\n"
    assert [row["outcome"] for row in goppi("audit", "--json").json] == ["not run"]


def test_runs_lists_newest_first_and_filters(goppi):
    assert (goppi("runs").out, goppi("runs", "--json").json, Path(".goppi").exists()) == ("No runs.\n", [], False)
    assert_one_line(goppi("runs", "--store", "typo.db"), 2, "no store")
    goppi.serve(["Done.", Fault.status(401)])
    goppi("run", "shop.py", "첫째", "--run-id", "한글")
    goppi("run", "123", "--run-id", "second")

    def ids(*options):
        return [run["id"] for run in goppi("runs", "--json", *options).json]

    assert ids() == ["second", "한글"]
    assert ids("--limit", "1") == ids("--status", "failed") == ids("--agent", "goppi") == ["second"]
    lines = goppi("runs").out.splitlines()
    assert len({cell_len(line.rpartition(" ")[0]) for line in lines}) == 1, "the last column lines up"


def test_markup_stays_text_and_controls_are_escaped_everywhere(goppi):
    goppi.serve([[HOSTILE, call("note", text=HOSTILE), call("refund", to=HOSTILE)], HOSTILE])
    commands = [
        ["run", "shop.py", HOSTILE, "--run-id", "a"],
        ["deny", "a", "--reason", HOSTILE, "--by", HOSTILE],
        *(["resume", "a"], ["runs"], ["runs", "--json"], ["show", HOSTILE]),
        *(["show", "a", *options] for options in ([], ["--full"], ["--json"])),
        *(["audit", *options] for options in ([], ["--csv"], ["--json"])),
    ]
    for command in commands:
        result = goppi(*command)
        printed = (result.out + result.err).replace("\r\n", "\n")
        assert "[bold]a[/nope] :smile:" in printed, command
        assert not set(printed) & set("\x1b\x9b\x07\r\u202e\u200f\u2066"), command
    assert goppi.last_run()["text"] == HOSTILE


def test_audit_lists_all_but_reads_oldest_first_and_an_effect_once(goppi):
    goppi.serve([[call("look", text="x"), call("note", text="1")], "Done.", "More.", call("refund", to="2")])
    goppi("run", "shop.py", "Hi", "--run-id", "a")
    goppi("fork", "a", "1")
    goppi("run", "--after", "a", "Go on", "--run-id", "b")
    rows = goppi("audit", "--json").json
    assert [(r["run_id"], r["tool"], r["outcome"]) for r in rows] == [("a", "note", "ok"), ("b", "refund", "waiting")]
    assert goppi("audit", "b", "--json").json == rows[1:]
    assert goppi("audit", "--since", "1h", "--json").json == rows
    assert goppi("audit", "--since", "0s", "--json").json == goppi("audit", "--agent", "x", "--json").json == []
    assert re.search(r'b +shop +refund +irreversible +waiting +\{"to":"2"\}', goppi("audit").out)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_csv_cell_is_a_formula_whatever_the_spreadsheet_splits_on(goppi, delimiter):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "＝1", "a;=1", 'a;"=1', "a\n=1", '환불, "완료"']
    goppi.serve([[call("note", text=text) for text in texts], "Done."])
    goppi("run", "shop.py", "Hi")
    out = goppi("audit", "--csv").out
    assert out.startswith('\ufeff"at",')
    cells = [cell for row in csv.reader(io.StringIO(out[1:]), delimiter=delimiter) for cell in row]
    assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@＝"))] == []
    rows = list(csv.DictReader(io.StringIO(out[1:])))
    assert [row["result"].replace("'", "") for row in rows] == texts


def test_prune_deletes_by_id_or_age_and_keeps_what_is_needed(goppi):
    goppi.serve(["Secret-4711.", "Two.", call("refund", to="A")])
    goppi("run", "Hi", "--run-id", "first")
    goppi("run", "More", "--after", "first", "--run-id", "second")
    goppi("run", "shop.py", "Hi", "--run-id", "waits")
    assert_one_line(goppi("prune"), 2, "--older-than")
    assert_one_line(goppi("prune", "--older-than", "6m"), 2, "90min")
    assert_one_line(goppi("prune", "sec"), 2, "no run")
    assert_one_line(goppi("prune", "first"), 1, "builds on it")
    assert goppi("prune", "--older-than", "1d").out == "Deleted 0 runs.\n"
    assert goppi("prune", "second").out == "Deleted 1 run.\n"
    assert goppi("prune", "--older-than", "0s", "--json").json == {"deleted": ["first"]}
    assert [run["id"] for run in goppi("runs", "--json").json] == ["waits"]
    assert not any(b"Secret-4711" in file.read_bytes() for file in Path(".goppi").iterdir() if file.is_file())
