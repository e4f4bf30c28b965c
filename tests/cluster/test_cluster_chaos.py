"""Three workers and 300 runs with writes, approvals and children, while everything that can fail does."""

import http.client
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from fleet import Refused, eventually
from fleet_agents import DESK, facts, plan

from goppi.service.runs import as_listed
from goppi.store.locations import open_store
from goppi.store.trees import runs_in

RUNS = int(os.environ.get("CHAOS_RUNS", 300))


def plan_of(number):
    """Each effect has a key of its own. Their order varies, so that a fault meets runs in each of them."""
    order = random.Random(number)
    child = order.sample([("note", f"{number} child's note"), ("pay", f"{number} child's payment")], 2)
    payment = ("pay", f"{number} {'to be denied' if number % 7 == 0 else 'payment'}")
    return plan(*order.sample([("note", f"{number} note"), ("clerk", child), payment], 3), ("note", f"{number} end"))


def outage_or_nothing(request):
    """As for a real client, a lost connection or a 503 means "try again". Anything else fails the test."""
    try:
        return request()
    except OSError, http.client.HTTPException:
        return None
    except Refused as refusal:
        if refusal.args[0] != 503:
            raise
        return None


class Chaos:
    def __init__(self, fleet, postgres):
        self.fleet, self.postgres, self.store = fleet, postgres, open_store(fleet.store)
        self.workers = [self.new_worker() for _ in range(3)]
        self.service = fleet.service(DESK)
        self.accepted, self.approved, self.takeovers = [], set(), {"killed": [], "frozen": []}
        self.is_over = threading.Event()

    def new_worker(self):
        return self.fleet.worker(DESK, TOOL_SECONDS="1")

    def submit(self, number):
        def start():
            return self.fleet.start("desk", plan_of(number), **{"Idempotency-Key": str(number)})

        self.accepted.append(eventually(lambda: outage_or_nothing(start), "the service to accept a run"))

    def all_have_ended(self):
        """This reads one list, because a run could go from waiting to running between two."""
        return not {as_listed(run).status for run in self.store.runs()} & {"running", "waiting"}

    def keep_deciding(self):
        while not self.is_over.wait(0.2):
            outage_or_nothing(self.decide_all)

    def decide_all(self):
        for run in self.fleet.request("GET", "/v1/runs?status=waiting&limit=200")["runs"]:
            for call in self.fleet.get(run["id"])["pending"]:
                key = call["input"]["key"]
                if call["needs"] == "settlement":
                    took_effect = bool(facts(self.fleet, "pay", key))
                    self.fleet.decide(run["id"], call, "settle", result="I looked.", is_error=not took_effect)
                elif key.endswith("denied"):
                    self.fleet.decide(run["id"], call, "deny")
                else:
                    self.approved.add(key)
                    self.fleet.decide(run["id"], call, "approve")

    def runs_on(self, worker):
        comings = sorted(facts(self.fleet, "took") + facts(self.fleet, "left"), key=lambda fact: fact.at)
        latest = {fact.key: fact for fact in comings}
        return [run_id for run_id, fact in latest.items() if (fact.kind, fact.pid) == ("took", worker.pid)]

    def pile_up(self, numbers):
        """However slow this machine is, a fault then meets many runs, each in the middle of an effect."""
        (self.fleet.folder / "jam").touch()
        for number in numbers:
            self.submit(number)
        eventually(lambda: sum(len(self.runs_on(worker)) for worker in self.workers) >= len(numbers), "a pile of runs")

    def unjam(self):
        (self.fleet.folder / "jam").unlink()

    def strike(self, how, number):
        """Signal the busiest worker, and wait until others have all its runs."""
        victim = max(self.workers, key=lambda worker: len(self.runs_on(worker)))
        victim.send_signal(number)
        struck_at, orphans = time.time(), self.runs_on(victim)
        self.unjam()
        if number == signal.SIGKILL:
            self.workers[self.workers.index(victim)] = self.new_worker()
        for run_id in orphans:
            self.takeovers[how] += self.seconds_to_take_over(run_id, victim, struck_at)
        return victim

    def seconds_to_take_over(self, run_id, victim, since):
        def taken():
            later = [fact for fact in facts(self.fleet, "took", run_id) if fact.at > since and fact.pid != victim.pid]
            return [fact.at - since for fact in later[:1]]

        # The signal may have come between the run's last commit and the hook that says so.
        eventually(lambda: taken() or self.fleet.get(run_id)["status"] == "done", "a takeover")
        return taken()

    def kill_a_worker(self):
        self.strike("killed", signal.SIGKILL)

    def freeze_and_thaw_a_worker(self):
        self.strike("frozen", signal.SIGSTOP).send_signal(signal.SIGCONT)

    def crash_postgres(self):
        self.unjam()
        self.postgres.restart("immediate")

    def kill_the_service(self):
        self.unjam()
        self.service.kill()
        self.service = self.fleet.service(DESK)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_no_accepted_run_is_lost_and_no_effect_is_repeated(deploy, postgres, capsys):
    with deploy() as fleet, ThreadPoolExecutor(1) as reviewer, ThreadPoolExecutor(2) as clients:
        chaos = Chaos(fleet, postgres)
        deciding = reviewer.submit(chaos.keep_deciding)
        faults = [
            *(chaos.kill_a_worker, chaos.crash_postgres, chaos.freeze_and_thaw_a_worker),
            *(chaos.kill_the_service, chaos.kill_a_worker),
        ]
        try:
            for wave, fault in enumerate(faults):
                numbers = range(wave, RUNS, len(faults))
                list(clients.map(chaos.submit, numbers[0::3]))
                chaos.pile_up(numbers[1::3])
                submitting = clients.map(chaos.submit, numbers[2::3])
                fault()
                list(submitting)
            eventually(lambda: deciding.done() or chaos.all_have_ended(), seconds=400)
        finally:
            chaos.is_over.set()
        deciding.result()

        trees = [list(runs_in(chaos.store, run_id)) for run_id in chaos.accepted]
        effects = Counter(fact.key for fact in facts(fleet, "note") + facts(fleet, "pay"))
        assert all(worker.poll() is None for worker in chaos.workers)

    assert len(set(chaos.accepted)) == len(list(chaos.store.runs())) == RUNS
    assert Counter(tuple(run.status for run in tree) for tree in trees) == {("done", "done"): RUNS}
    assert [key for key, times in effects.items() if times > 1] == []
    calls = [call for tree in trees for run in tree for turn in run.turns for call in turn.calls if not call.child]
    assert len(calls) == 5 * RUNS
    cut = Counter()
    for call in calls:
        key = call.input["key"]
        if call.outcome == "unknown" or any(decision.verdict == "settled" for decision in call.decisions):
            cut[call.name] += 1
        else:
            assert (call.outcome, effects[key]) == (("denied", 0) if key.endswith("denied") else ("ok", 1)), call
        assert call.name != "pay" or not effects[key] or key in chaos.approved
    with capsys.disabled():
        print(f"\n{RUNS} runs and {len(effects)} effects; {cut['note']} writes and {cut['pay']} payments were cut off")
        for how, seconds in chaos.takeovers.items():
            assert seconds
            print(f"{len(seconds)} runs of {how} workers were taken over in {min(seconds):.1f} to {max(seconds):.1f} s")
