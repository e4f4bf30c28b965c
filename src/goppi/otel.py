"""Sends OpenTelemetry spans. They are read from the journal after a run halts, so they do not slow its turns."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from goppi.core.errors import GoppiError, NotFound, SetupError, needs_extra
from goppi.core.run import Run
from goppi.reports.otel_spans import Span, spans_of, stretches_of
from goppi.runtime.active_run import current_run
from goppi.runtime.threads import in_thread
from goppi.store.base import Store
from goppi.tools.context import Context

with needs_extra("otel", "OpenTelemetry export"):
    from opentelemetry import context, trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor, SpanExportResult
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from opentelemetry.sdk.trace.id_generator import IdGenerator

_BATCH_SIZE = 512
_QUEUE_SIZE = 65_536  # The queue must be large, because all the spans of a run come at once.
_DEFAULT_QUEUE_SIZE = 2_048  # An application's own provider probably has the SDK's default.
_span_key: ContextVar[str] = ContextVar("goppi_span_key")  # The SDK gives no arguments to a generator of ids.


class OpenTelemetry:
    """For `Agent(hooks=)`. It exports the runs of the agent and its subagents. On a subagent it does nothing.

    Args:
        endpoint: An OTLP/HTTP receiver, such as http://localhost:4318.
        provider: A `TracerProvider`. If neither is given, the application's provider is used. If it has none,
            the `OTEL_EXPORTER_OTLP_*` variables say where spans go.
        content: Also export prompts, replies, arguments and results.
    """

    def __init__(
        self, endpoint: str | None = None, *, provider: trace.TracerProvider | None = None, content: bool = False
    ) -> None:
        if endpoint and provider:
            raise SetupError("provider= has its own exporter; leave out the endpoint")
        self._url = _traces_url(endpoint)
        self._provider = provider
        self._content = content
        self._tracer: trace.Tracer | None = None
        self._lock = threading.Lock()

    async def after_run(self, _: Context, run: Run[Any]) -> None:
        active = current_run.get()
        if active and not active.node.depth:
            await in_thread(self._export, active.journal.store, run.id, active.state.length, context.get_current())

    def flush(self) -> None:
        """Wait until the spans so far have been sent. They are also sent in the background, and at exit."""
        if isinstance(self._provider, TracerProvider):
            self._provider.force_flush()

    def _export(self, store: Store, run_id: str, length: int, parent: context.Context) -> None:
        stored = store.load(run_id)
        stored = replace(stored, entries=stored.entries[:length])  # Another process may have resumed it already.
        stretches = stretches_of(stored.entries)
        first = len(stretches) - 1
        while first and stretches[first - 1].was_interrupted:  # No hook ran at their end, so they were not sent.
            first -= 1
        tracer = self._connect()
        # A full queue drops spans, so wait for the exporter each time that half of the queue may be in use.
        queue_size = _QUEUE_SIZE if isinstance(self._provider, _OwnProvider) else _DEFAULT_QUEUE_SIZE
        spans = spans_of(store, stored, stretches[first:])
        for count, _ in enumerate(_emit(tracer, spans, parent, content=self._content), 1):
            if count % (queue_size // 2) == 0:
                self.flush()

    def _connect(self) -> trace.Tracer:
        """The provider is chosen on first use, because an application may set its own after it defines its agents."""
        with self._lock:
            if self._provider is None:
                self._provider = trace.get_tracer_provider()
                if self._url or isinstance(self._provider, trace.ProxyTracerProvider):
                    self._provider = _OwnProvider()
                    self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(self._url), _QUEUE_SIZE))
            self._tracer = self._tracer or _tracer(self._provider)
            return self._tracer


def export(
    store: Store, run_ids: Iterable[str], endpoint: str | None = None, *, since: float = 0, content: bool = False
) -> int:
    """Send what these runs, and all below them, finished at `since` or later. Returns the number of spans."""
    exporter = OTLPSpanExporter(_traces_url(endpoint))
    # The SDK's processors only log a failure, so the batches are collected here and given to the exporter directly.
    unsent = InMemorySpanExporter()
    provider = _OwnProvider()
    provider.add_span_processor(SimpleSpanProcessor(unsent))
    tracer = _tracer(provider)
    if isinstance(tracer, trace.NoOpTracer):
        raise SetupError("OTEL_SDK_DISABLED is set, so no span can be exported.")
    sent = 0

    def send() -> None:
        nonlocal sent
        batch = unsent.get_finished_spans()
        if batch and exporter.export(batch) is not SpanExportResult.SUCCESS:
            raise GoppiError(f"The OTLP receiver took {sent:,} spans and no more; check the endpoint and its headers.")
        sent += len(batch)
        unsent.clear()

    try:
        spans = (span for run_id in run_ids for span in _finished_spans(store, run_id) if span.end >= since)
        for count, _ in enumerate(_emit(tracer, spans, context.Context(), content=content), 1):
            if count % _BATCH_SIZE == 0:
                send()
        send()
    finally:
        exporter.shutdown()  # type: ignore[no-untyped-call]
        provider.shutdown()
    return sent


def _finished_spans(store: Store, run_id: str) -> Iterator[Span]:
    """A map or a workflow has no span. Each of its runs has traces of its own."""
    with suppress(NotFound):  # The run is a child that never started, or it has just been pruned.
        stored = store.load(run_id)
        if stored.started.kind != "agent":
            for child in stored.state().children.tallies:
                yield from _finished_spans(store, child)
            return
        stretches = stretches_of(stored.entries)
        if stored.is_claimed and stretches and not stretches[-1].ended:
            stretches.pop()  # A process is still at work on it.
        yield from spans_of(store, stored, stretches)


def _emit(tracer: trace.Tracer, spans: Iterable[Span], parent: context.Context, *, content: bool) -> Iterator[None]:
    """Give these spans and all below them to the tracer. It yields after each one, so that the caller can flush."""
    for span in spans:
        attributes = span.attributes | span.content if content else span.attributes
        attributes = {name: value for name, value in attributes.items() if value is not None}
        kind = trace.SpanKind.CLIENT if span.is_request else trace.SpanKind.INTERNAL
        _span_key.set(span.key)
        emitted = tracer.start_span(span.name, parent, kind, attributes, start_time=_nanoseconds(span.start))
        if "error.type" in attributes:
            emitted.set_status(trace.StatusCode.ERROR)
        emitted.end(_nanoseconds(span.end))
        yield
        if span.children:
            yield from _emit(tracer, span.children, trace.set_span_in_context(emitted, parent), content=content)


class _JournalIds(IdGenerator):
    """Gives a span the same id each time that it is exported, so that a backend can recognise duplicates."""

    def generate_span_id(self) -> int:
        return int(_span_key.get()[:16], 16)

    def generate_trace_id(self) -> int:
        return int(_span_key.get(), 16)


class _OwnProvider(TracerProvider):
    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "goppi"}))
        super().__init__(resource=resource, id_generator=_JournalIds())


def _tracer(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer("goppi", version("goppi"))


def _traces_url(endpoint: str | None) -> str | None:
    if endpoint is None:
        return None
    with suppress(ValueError, AttributeError):
        parts = urlsplit(endpoint)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/")
            return parts._replace(path=path if path.endswith("/traces") else f"{path}/v1/traces").geturl()
    raise SetupError("The endpoint must be the URL of an OTLP/HTTP receiver, such as http://localhost:4318.")


def _nanoseconds(at: float) -> int:
    return round(at * 1e6) * 1000
