"""A stand-in for the Messages API with a scripted model, in process or over HTTP. See docs/testing.md."""

from goppi.testing.clock import Clock
from goppi.testing.model import ScriptedModel
from goppi.testing.rate_limits import RateLimits
from goppi.testing.script import Fault, Reply, Request, call, fallback, thinking

__all__ = ["Clock", "Fault", "RateLimits", "Reply", "Request", "ScriptedModel", "call", "fallback", "thinking"]
