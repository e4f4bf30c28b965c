"""When a run repairs its requests: before one is sent, and after one is refused. `claude/repairs` says how."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from goppi.claude.errors import Failure
from goppi.claude.repairs import extras, media, refusals
from goppi.claude.repairs.drafts import Draft
from goppi.claude.repairs.media import MediaLimits, UnsendablePrompt
from goppi.core import repairs
from goppi.core.entries import Asked, Refusal, Repaired
from goppi.core.steps import Finish
from goppi.runtime.active_run import ActiveRun
from goppi.runtime.threads import in_thread

log = logging.getLogger("goppi")
MOST_ATTEMPTS = 40  # The most requests for one turn that may be refused.
_HURRIED_AFTER = 20  # After this many attempts, each repair removes more.
_LONGEST_PAUSE = 3  # The wait before an unchanged request is sent again, as a multiple of `Retries.first_delay`.
_SERVER_ERRORS = 3  # After this many in a row, the container may be the cause.
_REFUSAL_STATUSES = {
    "invalid_request_error": 400,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
}


class _Search(NamedTuple):
    """The search for a repair of one cause."""

    cause: object
    keeps: int  # How many unproven repairs there were when the search began. They stay.
    candidates: Iterator[Repaired]


class Repairer:
    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self._limits: dict[str, MediaLimits] = {}  # By model.
        self._checked: tuple[object, ...] = ()  # It changes whenever the next request needs another check.
        self._has_been_accepted = False
        self._forget_refusals()

    def _forget_refusals(self) -> None:
        self._attempts = 0
        self._resends = 0
        # The number of repairs that were made before any refusal. They stay even if no other repair helps.
        self._foreseen = len(self._run.state.unproven_repairs)
        self._search: _Search | None = None
        self._given_up: set[object] = set()  # The causes for which no repair is left.
        self._refusals: dict[int, Refusal] = {}  # The refusal that led to each unproven repair, by its position.

    async def prepare(self, note: str | None, compacts: int = 0) -> Finish | None:
        """Call this before each request. It repairs what the API is known to refuse."""
        state = self._run.state
        if not self._checked:
            self._leave_out_remembered()
        checked = state.conversation.attachments, len(state.compactions), compacts, state.setup
        if checked == self._checked:
            return None
        self._checked = checked
        self._search = None
        if state.conversation.attachments:
            try:
                for repair in await in_thread(self._foresee, note, compacts):
                    self._record(repair, len(state.unproven_repairs))
            except UnsendablePrompt as cause:
                return Finish("failed", "invalid_request_error", f"the prompt cannot be sent: {cause}.")
        self._foreseen = len(state.unproven_repairs)
        return None

    def refusal_in(self, failure: Failure, asked: Asked) -> Refusal | None:
        """The failure as a refusal, if a repair may help."""
        kind = "invalid_request_error" if failure.status == 422 else failure.kind
        # If the API's own compaction fails, we ask for a summary instead, so that needs no repair.
        if asked.by_server or failure.retryable or kind not in _REFUSAL_STATUSES:
            return None
        refusal = Refusal(status=_REFUSAL_STATUSES[kind], message=self._run.transport.redact(failure.message[:2_000]))
        is_for_compaction = failure.is_too_long and not (refusal.status == 413 and self._has_attachments())
        return None if is_for_compaction or refusals.cause_of(refusal) in self._given_up else refusal

    async def after_refusal(self, refusal: Refusal, asked: Asked) -> bool:
        """Record the next repair to try. False if there is none, and then the repairs that did not help are dropped.

        Raises `UnsendablePrompt` if the API refuses the run's own prompt.
        """
        state = self._run.state
        cause = refusals.cause_of(refusal)
        self._attempts += 1
        if not self._search or self._search.cause != cause:  # A new cause shows that the last repair has helped.
            self._search = _Search(cause, len(state.unproven_repairs), self._repairs_for(refusal, asked))
        _, keeps, candidates = self._search
        repair = await in_thread(next, candidates, None) if self._attempts < MOST_ATTEMPTS else None
        if repair:
            self._refusals[keeps] = refusal
            self._record(repair, keeps)
            if not repairs.is_a_change(repair) and self._run.retries.seconds:
                self._resends += 1
                await asyncio.sleep(self._run.retries.first_delay * min(self._resends, _LONGEST_PAUSE))
            return True
        self._given_up.add(cause)
        self._search = None
        if len(state.unproven_repairs) > self._foreseen:
            self._record(Repaired(at=0, why="no repair helped"), self._foreseen)
        return False

    async def after_server_error(self, failure: Failure, asked: Asked, failures: int) -> None:
        """An expired container can give a plain 500. So after three of those, every second attempt goes without it."""
        state = self._run.state
        if failure.status != 500 or failures < _SERVER_ERRORS or not state.container:
            return
        if "container" in extras.present(self._run.template.setup, state, asked):
            draft = await in_thread(self._draft, None, asked.compacts)
            self._record(
                draft.without_extras(["container"], "the container seems to have expired"), len(state.unproven_repairs)
            )
        elif state.unproven_repairs and state.unproven_repairs[-1].without == ["container"]:
            self._record(Repaired(at=0, why="the container was not the cause"), len(state.unproven_repairs) - 1)

    async def shrink(self, note: str | None) -> bool:
        """Remove the largest block of a request that is too long and cannot be compacted. False if there is none."""
        self._attempts += 1
        repair = await in_thread(lambda: refusals.without_largest(self._draft(note, 0)))
        if not repair or self._attempts >= MOST_ATTEMPTS:
            return False
        self._record(repair, len(self._run.state.unproven_repairs))
        return True

    def accepted(self, kept: list[Repaired]) -> None:
        """The API has accepted a request with these repairs."""
        run = self._run
        self._has_been_accepted = True
        if not (kept or self._attempts):
            return
        for position, repair in enumerate(kept):
            refusal = self._refusals.get(position)
            if refusal and (lasting := [extra for extra in repair.without if extra != "container"]):
                if subject := extras.subject_of(refusal.message, run.template.setup.model, run.template.digest):
                    extras.remember(run.transport.account, subject, lasting, refusal.message)
                log.warning("The API refused %s, so goppi goes on without: %s", " and ".join(lasting), repair.why)
        self._forget_refusals()

    def _record(self, repair: Repaired, keeps: int) -> None:
        self._run.journal.record(structs.replace(repair, at=time.time(), keeps=keeps))

    def _has_attachments(self) -> bool:
        return bool(self._run.state.conversation.attachments)

    def _leave_out_remembered(self) -> None:
        run = self._run
        state = run.state
        remembered = run.transport.refused_extras((run.template.setup.model, run.template.digest))
        if not remembered:
            return
        fullest = Asked(at=0, max_tokens=0, reserved=0, one_hour=True, first_party=run.transport.first_party)
        if unwanted := [extra for extra in extras.present(run.template.setup, state, fullest) if extra in remembered]:
            drops_thinking = not repairs.IN_PREFIX.isdisjoint(unwanted) and state.conversation.history.count
            why = "the API refused this in an earlier run"
            repair = Repaired(at=0, why=why, thinking_from=0 if drops_thinking else None, without=unwanted)
            self._record(repair, len(state.unproven_repairs))
            self._foreseen = len(state.unproven_repairs)

    def _foresee(self, note: str | None, compacts: int) -> list[Repaired]:
        run = self._run
        template = run.template
        model = template.setup.model
        if model not in self._limits:
            self._limits[model] = MediaLimits(run.transport.platform, template.model)
        draft = self._draft(note, compacts)
        found = []
        for check in self._limits[model].checks(len(template.encoded)):
            if repair := check(draft):
                found.append(repair)
                draft = replace(draft, messages=repairs.applied(draft.messages, [repair]))
        has_format = extras.has_format(template.without(run.state.next_without()).setup)
        if has_format and media.wants_citations(draft):
            found.append(draft.without_extras(["format"], "citations cannot stand beside an output format"))
        return found

    def _repairs_for(self, refusal: Refusal, asked: Asked) -> Iterator[Repaired]:
        """This is a generator, so that all of its work is done in the thread that reads it."""
        run = self._run
        setup = run.template.setup
        yield from refusals.repairs_for(
            refusal,
            self._draft(None, asked.compacts),
            present=extras.present(setup, run.state, asked),
            settings=list(setup.fields),
            setup_is_proven=self._has_been_accepted,
            is_hurried=self._attempts > _HURRIED_AFTER,
        )

    def _draft(self, note: str | None, compacts: int) -> Draft:
        """The messages of the next request, with the unproven repairs applied."""
        state = self._run.state
        conversation = state.conversation
        messages = conversation.history.messages()
        if not compacts and (unsent := state.unsent_blocks(note)):
            messages.append({"role": "user", "content": unsent})
        position = conversation.history.count if conversation.task_position is None else conversation.task_position
        blocks = messages[position]["content"] if position < len(messages) else []
        messages = repairs.applied(messages, state.unproven_repairs)[: compacts or None]
        return Draft(
            messages=messages,
            accepted=conversation.accepted,
            prompt=frozenset((position, index) for index, block in enumerate(blocks) if block in conversation.task),
        )
