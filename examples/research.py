"""Parallel research: an orchestrator, and cheap readers over a folder of documents.

python examples/research.py docs "How does goppi keep a refund from being paid twice?"
"""

import sys

from goppi import Agent, Limits
from goppi.toolsets import Files

folder, question = sys.argv[1:]
files = Files(folder)

reader = Agent(
    name="reader",
    model="claude-haiku-5-5",
    system="Read the files that you are given. Report only what bears on the question, with quotes and file names.",
    tools=[files],
    limits=Limits(turns=10, usd=0.25),
)
researcher = Agent(
    name="researcher",
    system="List the documents, share them among readers in one reply, and answer from their reports. Cite files.",
    tools=[
        *(tool for tool in files if tool.name == "list_files"),
        reader.as_tool("read", "Call this to have a few files read. Give their paths and the question."),
    ],
    limits=Limits(usd=2),  # For the readers too.
)

run = researcher.run(question)
print(run.text)
print(f"{len(run.children)} readers, ${run.cost:.4f}", file=sys.stderr)
