"""One file for each library, written as its documentation would have it and with nothing set that need not be.

Each defines `FIXES`, which names by case the one option that is meant for it, and `async def run(trial) -> Ending`.
"""
