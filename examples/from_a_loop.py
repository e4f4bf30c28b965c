"""Moving a hand-written `while` loop to goppi. Its tool dicts and its executor stay as they are.

python examples/from_a_loop.py "Close ticket T-1"

The loop that this replaces:

    messages = [{"role": "user", "content": prompt}]
    while True:
        reply = client.messages.create(model=MODEL, max_tokens=4096, tools=TOOLS, messages=messages)
        messages.append({"role": "assistant", "content": reply.content})
        if reply.stop_reason != "tool_use":
            break
        messages.append({"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": block.id, "content": execute(block.name, block.input)}
            for block in reply.content if block.type == "tool_use"
        ]})
"""

import sys

from goppi import Agent, Tool

TICKETS = {"T-1": "open"}
TICKET_ID = {"type": "object", "properties": {"ticket_id": {"type": "string"}}, "required": ["ticket_id"]}
TOOLS = [
    {"name": "get_ticket", "description": "Call this to get a ticket's status.", "input_schema": TICKET_ID},
    {"name": "close_ticket", "description": "Call this once a ticket is solved.", "input_schema": TICKET_ID},
]


def execute(name, input):
    status = TICKETS[input["ticket_id"]]
    if name == "close_ticket":
        status = TICKETS[input["ticket_id"]] = "closed"
    return status


# Limits, retries, caching, validation and the journal come with these two lines.
agent = Agent(tools=Tool.from_definitions(TOOLS, execute, effects={"get_ticket": "read"}))
print(agent.run(sys.argv[1]).text)
