"""Tools that remember what they did, and shorthands for reading requests."""

import time

from goppi import Context, tool
from goppi.core.values import describe


class Helpdesk:
    def __init__(self):
        self.done = []
        self.keys = []

    @tool(effect="read")
    def get_ticket(self, ticket_id: str) -> str:
        """Look up a ticket."""
        self.done.append(("get_ticket", ticket_id))
        return f"{ticket_id} is open"

    @tool
    def add_note(self, text: str) -> str:
        """Add a note."""
        self.done.append(("add_note", text))
        return "noted"

    @tool(effect="irreversible")
    def refund(self, amount: int, ctx: Context) -> str:
        """Pay money back."""
        self.done.append(("refund", amount))
        self.keys.append(ctx.idempotency_key)
        return f"refunded {amount}"

    def __iter__(self):
        return iter([self.get_ticket, self.add_note, self.refund])


def results(request):
    return [describe(result["content"]) for result in request.results]


def last_text(request):
    return describe(request.messages[-1]["content"])


def outcomes(run):
    return [call.outcome for turn in run.turns for call in turn.calls]


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value
