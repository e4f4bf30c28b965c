"""Maps a task's prompts, and prints the process's peak memory and the size of the results. Started by `stand_in.py`."""

import gc
import json
import sys

from bench.interface import API_KEY, peak_megabytes
from bench.tasks import Task
from goppi import Agent


def megabytes(value: object) -> float:
    """Of all the data that it refers to."""
    seen, size, pending = set(), 0, [value]
    while pending:
        if id(each := pending.pop()) not in seen and not callable(each):
            seen.add(id(each))
            size += sys.getsizeof(each)
            pending += gc.get_referents(each)
    return size / 2**20


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    task = Task(**job["task"])
    runs = Agent(system=task.system(), base_url=job["base_url"], api_key=API_KEY).map(
        map(task.prompt, range(task.runs))
    )
    peak = peak_megabytes()
    if [run.text for run in runs] != [f"Ticket {number} is done." for number in range(task.runs)]:
        raise RuntimeError("wrong answers, or a wrong order")
    print(json.dumps({"peak_mb": peak, "results_mb": megabytes(runs)}))
