"""Keeping a run's requests acceptable: by repairs before they are sent, and by others once one is refused."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from goppi.claude.errors import Failure
from goppi.claude.repairs import extras, media, refusals
from goppi.claude.repairs.drafts import Draft
from goppi.claude.repairs.media import MediaLimits, UnsendablePrompt
from goppi.core import repairs
from goppi.core.entries import Asked, Refusal, Repaired
from goppi.core.steps import Finish
from goppi.runtime.scope import Scope, log
from goppi.runtime.threads import in_thread

MOST_ATTEMPTS = 40  # Refused requests for one turn.
_HURRIED_AFTER = 20
_LONGEST_PAUSE = 3  # Before an unchanged request is sent again, in units of the first delay of a retry.
_SERVER_ERRORS = 3  # In a row, before the container is suspected.
_REFUSAL_STATUSES = {
    "invalid_request_error": 400,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
}


class Repairing:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._limits: MediaLimits | None = None
        self._checked: tuple[int, ...] = ()
        self._has_been_accepted = False
        self._forget_refusals()

    def _forget_refusals(self) -> None:
        self._attempts = self._resends = 0
        self._foreseen = len(self.scope.state.unproven_repairs)  # Those that stay whatever becomes of the others.
        self._search: tuple[object, int, Iterator[Repaired]] | None = None  # A cause, its `keeps`, and what is left.
        self._given_up: set[object] = set()
        self._lessons: dict[int, Refusal] = {}  # What each repair that is on trial was made for.

    async def prepare(self, note: str | None, compacts: int = 0) -> Finish | None:
        """Before each request: repair what the API is known to refuse."""
        scope, state = self.scope, self.scope.state
        if not self._checked:
            self._leave_out_remembered()
        checked = state.conversation.attachments, len(state.compactions), compacts
        if checked == self._checked:
            return None
        self._checked, self._search = checked, None
        if state.conversation.attachments:
            try:
                for repair in await in_thread(self._foresee, note, compacts):
                    self._record(repair, len(state.unproven_repairs))
            except UnsendablePrompt as cause:
                return Finish("failed", "invalid_request_error", f"the prompt cannot be sent: {cause}.")
        self._foreseen = len(scope.state.unproven_repairs)
        return None

    def refusal_in(self, failure: Failure, asked: Asked) -> Refusal | None:
        """The failure, if it is one that a repair may cure."""
        kind = "invalid_request_error" if failure.status == 422 else failure.kind
        # The server's compaction has our own summary to fall back on.
        if asked.by_server or failure.retryable or kind not in _REFUSAL_STATUSES:
            return None
        refusal = Refusal(status=_REFUSAL_STATUSES[kind], message=self.scope.transport.redact(failure.message[:2_000]))
        is_for_compaction = failure.is_too_long and not (refusal.status == 413 and self._has_attachments())
        return None if is_for_compaction or refusals.cause_of(refusal) in self._given_up else refusal

    async def after_refusal(self, refusal: Refusal, asked: Asked) -> bool:
        """Put the next repair on trial. False if there is none, and then none is left on trial.

        Raises `UnsendablePrompt` if the API refuses the run's own prompt.
        """
        state, cause = self.scope.state, refusals.cause_of(refusal)
        self._attempts += 1
        if not self._search or self._search[0] != cause:  # Another cause shows that the last repair has helped.
            self._search = cause, len(state.unproven_repairs), self._repairs_for(refusal, asked)
        _, keeps, candidates = self._search
        repair = await in_thread(next, candidates, None) if self._attempts < MOST_ATTEMPTS else None
        if repair:
            self._lessons[keeps] = refusal
            self._record(repair, keeps)
            if not repairs.is_a_change(repair) and self.scope.retries.seconds:
                self._resends += 1
                await asyncio.sleep(self.scope.retries.first_delay * min(self._resends, _LONGEST_PAUSE))
            return True
        self._given_up.add(cause)
        self._search = None
        if len(state.unproven_repairs) > self._foreseen:
            self._record(Repaired(at=0, why="no repair helped"), self._foreseen)
        return False

    async def after_server_error(self, failure: Failure, asked: Asked, failures: int) -> None:
        """An expired container can give a plain 500. So from the third on, every other attempt goes without it."""
        state = self.scope.state
        if failure.status != 500 or failures < _SERVER_ERRORS or not state.container:
            return
        if "container" in extras.present(self.scope.template.setup, state, asked):
            draft = await in_thread(self._draft, None, asked.compacts)
            self._record(
                draft.without_extras(["container"], "the container seems to have expired"), len(state.unproven_repairs)
            )
        elif state.unproven_repairs and state.unproven_repairs[-1].without == ["container"]:
            self._record(Repaired(at=0, why="the container was not the cause"), len(state.unproven_repairs) - 1)

    async def shrink(self, note: str | None) -> bool:
        """For a request that is too long though nothing is left to summarise. False if nothing can be removed."""
        self._attempts += 1
        repair = await in_thread(lambda: refusals.without_largest(self._draft(note, 0)))
        if not repair or self._attempts >= MOST_ATTEMPTS:
            return False
        self._record(repair, len(self.scope.state.unproven_repairs))
        return True

    def accepted(self, kept: list[Repaired]) -> None:
        """The API has taken a request with these repairs."""
        scope, self._has_been_accepted = self.scope, True
        if not (kept or self._attempts):
            return
        for position, repair in enumerate(kept):
            refusal = self._lessons.get(position)
            if refusal and (lasting := [extra for extra in repair.without if extra != "container"]):
                if subject := extras.subject_of(refusal.message, scope.template.setup.model, scope.template.digest):
                    extras.remember(scope.transport.account, subject, lasting, refusal.message)
                log.warning("The API refused %s, so goppi goes on without: %s", " and ".join(lasting), repair.why)
        self._forget_refusals()

    def _record(self, repair: Repaired, keeps: int) -> None:
        self.scope.journal.record(structs.replace(repair, at=time.time(), keeps=keeps))

    def _has_attachments(self) -> bool:
        return bool(self.scope.state.conversation.attachments)

    def _leave_out_remembered(self) -> None:
        scope, state = self.scope, self.scope.state
        remembered = scope.transport.refused_extras((scope.template.setup.model, scope.template.digest))
        if not remembered:
            return
        fullest = Asked(at=0, max_tokens=0, reserved=0, one_hour=True, first_party=scope.transport.first_party)
        if unwanted := [extra for extra in extras.present(scope.template.setup, state, fullest) if extra in remembered]:
            unbinds = not repairs.IN_PREFIX.isdisjoint(unwanted) and state.conversation.history.count
            why = "the API refused this in an earlier run"
            repair = Repaired(at=0, why=why, thinking_from=0 if unbinds else None, without=unwanted)
            self._record(repair, len(state.unproven_repairs))
            self._foreseen = len(state.unproven_repairs)

    def _foresee(self, note: str | None, compacts: int) -> list[Repaired]:
        scope, template = self.scope, self.scope.template
        self._limits = self._limits or MediaLimits(scope.transport.platform, template.model)
        draft, found = self._draft(note, compacts), []
        for check in self._limits.checks(len(template.encoded)):
            if repair := check(draft):
                found.append(repair)
                draft = replace(draft, messages=repairs.applied(draft.messages, [repair]))
        has_format = extras.has_format(template.without(scope.state.next_without()).setup)
        if has_format and media.wants_citations(draft):
            found.append(draft.without_extras(["format"], "citations cannot stand beside an output format"))
        return found

    def _repairs_for(self, refusal: Refusal, asked: Asked) -> Iterator[Repaired]:
        """A generator, so that all of its work is done in the thread that reads it."""
        scope, setup = self.scope, self.scope.template.setup
        yield from refusals.repairs_for(
            refusal,
            self._draft(None, asked.compacts),
            present=extras.present(setup, scope.state, asked),
            settings=list(setup.fields),
            setup_is_proven=self._has_been_accepted,
            is_hurried=self._attempts > _HURRIED_AFTER,
        )

    def _draft(self, note: str | None, compacts: int) -> Draft:
        """The messages of the next request, with the repairs that are on trial."""
        state, conversation = self.scope.state, self.scope.state.conversation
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
