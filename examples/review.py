"""A code reviewer. It reads the repository for context, and exits 1 if it finds a bug.

git diff main | python examples/review.py
"""

import sys
from typing import Literal

from pydantic import BaseModel

from goppi import Agent, Limits
from goppi.toolsets import Files


class Finding(BaseModel):
    file: str
    line: int
    severity: Literal["bug", "risk", "nit"]
    comment: str


reviewer = Agent(
    name="reviewer",
    system="Review the diff. Read the code around a change before you judge it. Report only what you are sure of.",
    tools=[Files(".")],
    output=list[Finding],
    limits=Limits(usd=1),
)

diff = sys.stdin.buffer.read().decode(errors="replace")
findings = reviewer.run(diff).output if diff.strip() else []
for finding in findings:
    print(f"{finding.file!r}:{finding.line}: {finding.severity}: {finding.comment!r}")
sys.exit(any(finding.severity == "bug" for finding in findings))
