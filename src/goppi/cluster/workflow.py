"""All that Temporal knows of a run: its id, and that it is to be advanced.

A workflow is open for just as long as its run has work to do. A run that waits for a person has none, so it costs
Temporal nothing, and starting a workflow "unless it is open" is a safe way to say that a run is due.
"""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

WORKFLOW, ADVANCE, WAKE = "goppi.run", "goppi.advance", "wake"
# A silent worker loses its runs after this. One that is frozen swallows one more attempt, so some wait twice as long.
HEARTBEAT_TIMEOUT = timedelta(seconds=10)
TASK_TIMEOUT = timedelta(seconds=5)  # How long a silent worker can hold up a step of the workflow itself.
_RETRIES = RetryPolicy(initial_interval=timedelta(seconds=0.5), maximum_interval=timedelta(seconds=4))
_NO_LIMIT = timedelta(days=365)  # Temporal demands one. A run has limits of its own.


@workflow.defn(name=WORKFLOW, sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, run_id: str) -> None:
        activation, self._woken = 0, True
        while self._woken:
            # By the server's clock and not a count, so that it goes on rising in the run's next workflow.
            activation, self._woken = max(activation + 1, workflow.time_ns() // 1000), False
            await workflow.execute_activity(
                ADVANCE,
                args=(run_id, activation),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                start_to_close_timeout=_NO_LIMIT,
                retry_policy=_RETRIES,
            )
