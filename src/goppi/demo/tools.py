"""The demo's tools. They keep tickets and payments in SQLite, and send mail to a Maildir or an SMTP server."""

import mailbox
import os
import smtplib
import sqlite3
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from email.message import EmailMessage
from email.utils import formatdate
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from goppi.core.errors import SetupError
from goppi.tools.context import Context, ToolError
from goppi.tools.tool import Tool

_SCHEMA = """
CREATE TABLE IF NOT EXISTS tickets (
    id TEXT PRIMARY KEY, customer TEXT, email TEXT, subject TEXT, body TEXT, status TEXT, note TEXT);
CREATE TABLE IF NOT EXISTS payments (
    id TEXT PRIMARY KEY, ticket_id TEXT, order_id TEXT, amount_krw INTEGER, paid_at TEXT, refund_key TEXT);
"""
_SUBJECT = "카드가 두 번 결제되었습니다"
_BODY = "어제 주문(ORD-0042)을 한 번만 했는데 카드에서 39,000원이 두 번 빠져나갔습니다. 확인 후 환불 부탁드립니다."


class Status(StrEnum):
    OPEN = "open"
    IN_PROGRESS = "in_progress"
    RESOLVED = "resolved"


class Desk:
    def __init__(self, folder: Path, smtp_url: str | None = None) -> None:
        self.folder = folder
        self.smtp = _smtp_address(smtp_url) if smtp_url else None
        folder.mkdir(parents=True, exist_ok=True)
        with self._db() as db:
            db.executescript(_SCHEMA)

    def tools(self) -> list[Tool[..., Any]]:
        return [
            Tool(self.get_ticket, effect="read"),
            Tool(self.update_ticket, effect="write", idempotent=True),
            Tool(self.refund, effect="irreversible", reconcile=self._find_refund),
            Tool(self.send_reply, effect="irreversible"),
        ]

    def open_ticket(self) -> str:
        """Add a ticket with a double charge. Each one has a new id, so the demo can be run again."""
        with self._db() as db:
            db.execute("BEGIN IMMEDIATE")
            number = 1234 + db.execute("SELECT count(*) FROM tickets").fetchone()[0]
            ticket_id = f"TICKET-{number}"
            email = os.environ.get("GOPPI_DEMO_TO", "customer@example.com")
            db.execute(
                "INSERT INTO tickets VALUES (?, '고객', ?, ?, ?, 'open', '')", (ticket_id, email, _SUBJECT, _BODY)
            )
            for suffix, paid_at in (("A", "14:02:11"), ("B", "14:02:13")):
                row = f"PAY-{number}{suffix}", ticket_id, paid_at
                db.execute("INSERT INTO payments VALUES (?, ?, 'ORD-0042', 39000, ?, NULL)", row)
        return ticket_id

    def get_ticket(self, ticket_id: str) -> dict[str, Any]:
        """Look up a ticket and the customer's payments. Call it before you answer any question about a ticket.

        Args:
            ticket_id: Such as TICKET-1234.
        """
        with self._db() as db:
            if not (ticket := db.execute("SELECT * FROM tickets WHERE id = ?", (ticket_id,)).fetchone()):
                raise ToolError(f"There is no ticket {ticket_id}.")
            columns = "id, order_id, amount_krw, paid_at, refund_key IS NOT NULL AS refunded"
            payments = db.execute(f"SELECT {columns} FROM payments WHERE ticket_id = ?", (ticket_id,))
            return dict(ticket) | {"payments": [dict(payment) for payment in payments]}

    def update_ticket(self, ticket_id: str, status: Status, note: str = "") -> str:
        """Set a ticket's status. Call it with `resolved` once the customer has been answered.

        Args:
            ticket_id: Such as TICKET-1234.
            status: The new status.
            note: What was done, for colleagues.
        """
        with self._db() as db:
            query = "UPDATE tickets SET status = ?, note = ? WHERE id = ?"
            if not db.execute(query, (status, note, ticket_id)).rowcount:
                raise ToolError(f"There is no ticket {ticket_id}.")
        return f"{ticket_id} is now {status}."

    def refund(self, payment_id: str, ctx: Context) -> str:
        """Refund one payment in full. Call it only when the ticket's payments show a duplicate charge.

        Args:
            payment_id: The id of the duplicate payment, from get_ticket.
        """
        with self._db() as db:
            query = "UPDATE payments SET refund_key = ? WHERE id = ? AND refund_key IS NULL"
            if not db.execute(query, (ctx.idempotency_key, payment_id)).rowcount:
                raise ToolError(f"There is no payment {payment_id}, or it has been refunded already.")
        return f"{payment_id} is refunded."

    def _find_refund(self, payment_id: str, ctx: Context) -> str:
        with self._db() as db:
            if not db.execute("SELECT 1 FROM payments WHERE refund_key = ?", (ctx.idempotency_key,)).fetchone():
                raise ToolError("The refund did not go through.")
        return f"{payment_id} is refunded."

    def send_reply(self, ticket_id: str, message: str, ctx: Context) -> str:
        """E-mail the customer. Call it once, when the answer is final.

        Args:
            ticket_id: Such as TICKET-1234.
            message: The whole reply, in the customer's language.
        """
        ticket = self.get_ticket(ticket_id)
        mail = EmailMessage()
        mail["From"] = os.environ.get("GOPPI_DEMO_FROM", "support@example.com")
        mail["To"] = ticket["email"]
        mail["Subject"] = f"Re: {ticket['subject']} [{ticket['id']}]"
        mail["Date"] = formatdate(localtime=True)
        mail["Message-ID"] = f"<{ctx.idempotency_key}@goppi.invalid>"
        mail.set_content(message, cte="base64" if self.smtp else "8bit")
        if self.smtp:
            _send_by_smtp(self.smtp, mail)
        else:
            mailbox.Maildir(self.folder / "mail").add(mail)
        return f"Sent to {ticket['email']}."

    @contextmanager
    def _db(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self.folder / "tickets.db", timeout=30)) as db, db:
            db.row_factory = sqlite3.Row
            yield db


def _smtp_address(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("smtp", "smtps") and parts.hostname and parts.port != 0:
            return parts
    raise SetupError("GOPPI_DEMO_SMTP must look like smtp://host:port or smtps://user:password@host")


def _send_by_smtp(url: SplitResult, mail: EmailMessage) -> None:
    assert url.hostname
    tls = ssl.create_default_context()
    begins_with_tls = url.scheme == "smtps"
    connect = partial(smtplib.SMTP_SSL, context=tls) if begins_with_tls else smtplib.SMTP
    # The client introduces itself with the sender's domain, because looking up this machine's name can hang.
    own_name = mail["From"].addresses[0].domain
    with closing(connect(url.hostname, url.port or 0, own_name, timeout=30)) as smtp:
        if url.username:
            if not begins_with_tls:
                smtp.starttls(context=tls)  # A password is never sent without encryption.
            smtp.login(unquote(url.username), unquote(url.password or ""))
        smtp.send_message(mail)
        with suppress(OSError):  # The server has accepted the mail, so an error in closing does not matter.
            smtp.quit()
