"""A workflow: read, summarise, translate, save. Run it again, and only what is new or unfinished is paid for.

python examples/translate.py README.md summary.ko.md
"""

import sys
from pathlib import Path

import goppi
from goppi import Agent, Limits

summariser = Agent(name="summariser", model="claude-haiku-5-5", system="Summarise the text in five sentences.")
translator = Agent(name="translator", system="Translate the text into natural Korean. Reply with nothing else.")

source, target = map(Path, sys.argv[1:])
with goppi.workflow(f"translate-{source.name}", limits=Limits(usd=0.5)) as flow:
    text = source.read_text(encoding="utf-8-sig")  # Not a step, so that an edited file is read anew.
    summary = summariser.run(text).text
    korean = translator.run(summary).text
    target.write_text(korean, encoding="utf-8")
print(f"Saved {target}, ${flow.cost:.4f} so far")
