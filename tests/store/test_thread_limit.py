"""Tools that hang hold their threads, until the operating system gives no more."""

import asyncio
import json
import subprocess
import sys
import threading

import pytest

from goppi import tool
from goppi.runtime.threads import in_thread
from goppi.testing import call

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not limit the address space")
# The limit is real: each thread's stack is large, and the address space has room for only a few more.
PRELUDE = '''
import asyncio, json, resource, threading
from goppi import Agent, GoppiError, tool
from goppi.agent import config_of
from goppi.runtime import threads
from goppi.testing import ScriptedModel, call

STACK = 2**30
release, paid, seen = threading.Event(), [], {}
threads._PATIENCE_SECONDS = 0.2

@tool(effect="irreversible", approval=False)
def pay() -> str:
    """Pay."""
    paid.append(1)
    return "paid"

def script(request):
    return call(request.prompt) if request.turn == 1 and request.prompt != "Hi" else "Done"

def leave_room_for(count):
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    threading.stack_size(STACK)
    resource.setrlimit(resource.RLIMIT_AS, (used + count * STACK + STACK * 3 // 4, resource.RLIM_INFINITY))

def lift_the_limit():
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

agent = Agent(client=ScriptedModel(script), tools=[pay], store="runs.db")
'''


def observe(program):
    source = f"{PRELUDE}\n{program}\nprint(json.dumps(seen))"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=50)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout), done.stderr


@linux_only
def test_at_the_thread_limit_nothing_is_lost_and_the_process_recovers():
    seen, logged = observe("""
async def main():
    await agent.arun("Hi")
    await asyncio.sleep(0.3)  # Until the writer's watch has given its thread back.
    leave_room_for(2)
    hung = [asyncio.create_task(threads.in_thread(release.wait)) for _ in range(12)]
    await asyncio.wait(hung, return_when=asyncio.FIRST_EXCEPTION)

    # A write then needs a thread, as it does when another process is writing.
    config_of(agent).writer().store.append_now = lambda _: None
    refused = await agent.arun("pay")
    seen["told"], seen["paid at the limit"] = refused.turns[0].calls[0].text, len(paid)

    release.set()
    await asyncio.gather(*hung, return_exceptions=True)
    seen["stored"] = (await agent.aget(refused.id)).status
    seen["later"] = (await agent.arun("pay")).turns[0].calls[0].text

asyncio.run(main())
""")
    assert "cannot start another thread" in seen.pop("told") and "cannot start another thread" in logged
    assert seen == {"paid at the limit": 0, "stored": "done", "later": "paid"}


@linux_only
def test_a_burst_past_the_thread_limit_waits_for_free_threads():
    seen, _ = observe("""
import time
async def main():
    threads._PATIENCE_SECONDS = 30
    leave_room_for(2)
    seen["results"] = await asyncio.gather(*(threads.in_thread(lambda n=n: time.sleep(0.01) or n) for n in range(10)))

asyncio.run(main())
""")
    assert seen["results"] == list(range(10))


@linux_only
def test_a_blocking_call_that_gets_no_thread_fails_and_the_next_one_works():
    seen, _ = observe("""
leave_room_for(0)
try:
    agent.run("Hi")
except GoppiError as error:
    seen["error"] = str(error)
lift_the_limit()
seen["later"] = agent.run("Hi").text
""")
    assert "cannot start another thread" in seen["error"] and seen["later"] == "Done"


def test_threads_that_pile_up_are_reported_with_the_tool_that_holds_them(scripted, caplog):
    release = threading.Event()

    @tool(effect="read", timeout=0.05)
    def fetch_page(number: int) -> str:
        """Fetch a page."""
        release.wait()
        return "late"

    def script(request):
        return [call("fetch_page", number=number) for number in range(8)] if request.turn == 1 else "Done"

    agent, _ = scripted(script, tools=[fetch_page], store=":memory:")
    try:
        agent.map(["Go"] * 5)
    finally:
        release.set()
    (warning,) = [message for message in caplog.messages if "piling up" in message]
    assert "fetch_page" in warning


def test_many_threads_that_are_waited_for_are_not_reported(caplog):
    together = threading.Barrier(40)

    async def main():
        await asyncio.gather(*(in_thread(together.wait) for _ in range(40)))

    asyncio.run(main())
    assert not caplog.messages
