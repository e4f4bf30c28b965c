"""Where runs that wait or have ended are announced, and how that is signed, as Standard Webhooks describes."""

import base64
import binascii
import hmac
import time
from collections.abc import Sequence

from goppi.claude.transports.http import web_address
from goppi.core.errors import SetupError

RETRY_SECONDS = (1, 5, 30, 120, 600, 1800, 7200, 18_000, 28_800, 28_800)


class Webhook:
    """Where to announce runs. A secret that begins with `whsec_` is base64; any other is used as it is."""

    def __init__(self, url: str, secret: str, *, retry_seconds: Sequence[float] = RETRY_SECONDS) -> None:
        if not (address := web_address(url)):
            raise SetupError("The webhook's address must look like https://host[:port][/path].")
        self.url, self.retry_seconds = address, retry_seconds
        encoded = secret.removeprefix("whsec_")
        try:
            self._key = secret.encode() if encoded == secret else base64.b64decode(encoded.encode(), validate=True)
        except binascii.Error:
            raise SetupError("The webhook's secret begins with whsec_, so the rest must be base64.") from None
        if not self._key:
            raise SetupError("The webhook's secret is empty.")

    def headers(self, message_id: str, body: bytes) -> dict[str, str]:
        now = str(int(time.time()))
        signature = hmac.digest(self._key, f"{message_id}.{now}.".encode() + body, "sha256")
        return {
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
            "content-type": "application/json",
            "user-agent": "goppi",
        }
