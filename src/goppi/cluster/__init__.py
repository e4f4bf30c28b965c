"""Many machines: Temporal decides which worker advances a run, and PostgreSQL stores its journal."""

from goppi.core.errors import needs_extra

with needs_extra("cluster", "Running on Temporal"):
    from goppi.cluster.scheduler import TemporalScheduler
    from goppi.cluster.worker import work

__all__ = ["TemporalScheduler", "work"]
