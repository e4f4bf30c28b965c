"""Python checks for cases.yaml."""

import re

from goppi.core.run import Run


def replies_in_english(run: Run[str]) -> bool | str:
    messages = [call.input["message"] for turn in run.turns for call in turn.calls if call.name == "send_reply"]
    return not re.search("[가-힣]", " ".join(messages)) or "the reply to the customer has Korean in it"
