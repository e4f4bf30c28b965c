"""OpenTelemetry spans, read from the journal once a run has halted, so that they cost its turns nothing."""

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
from goppi.reports.otel_spans import Span, Spans, stretches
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

_BATCH = 512
_QUEUE = 65_536  # A run's spans come all at once.
_key: ContextVar[str] = ContextVar("goppi_span_key")


class OpenTelemetry:
    """For `Agent(hooks=)`. It exports the agent's runs with their subagents', and does nothing on a subagent.

    Args:
        endpoint: An OTLP/HTTP receiver, such as http://localhost:4318.
        provider: A `TracerProvider`. With neither, the application's own is used if it has set one, and otherwise
            the `OTEL_EXPORTER_OTLP_*` variables say where spans go.
        content: Also export prompts, replies, arguments and results.
    """

    def __init__(
        self, endpoint: str | None = None, *, provider: trace.TracerProvider | None = None, content: bool = False
    ) -> None:
        if endpoint and provider:
            raise SetupError("provider= has its own exporter; leave out the endpoint")
        self._url, self._provider, self._content = _traces_url(endpoint), provider, content
        self._tracer: trace.Tracer | None = None
        self._lock = threading.Lock()

    async def after_run(self, _: Context, run: Run[Any]) -> None:
        scope = current_run.get()
        if scope and not scope.node.depth:
            await in_thread(self._export, scope.journal.store, run.id, scope.state.length, context.get_current())

    def flush(self) -> None:
        """Wait until the spans so far have been sent. That also happens by itself, and when the process exits."""
        if isinstance(self._provider, TracerProvider):
            self._provider.force_flush()

    def _export(self, store: Store, run_id: str, length: int, parent: context.Context) -> None:
        stored = store.load(run_id)
        stored = replace(stored, entries=stored.entries[:length])  # Another process may have resumed it already.
        spans, due = Spans(store, stored), stretches(stored.entries)
        first = len(due) - 1
        while first and due[first - 1].was_cut_off:  # No hook ran at the end of those.
            first -= 1
        tracer, is_ours = self._connect()
        for stretch in due[first:]:
            for count, _ in enumerate(_emit(tracer, spans.of(stretch), parent, content=self._content), 1):
                if not count % (_QUEUE // 2 if is_ours else 2 * _BATCH):  # A full queue drops spans.
                    self.flush()

    def _connect(self) -> tuple[trace.Tracer, bool]:
        """On first use, since an application may set its provider after it has defined its agents."""
        with self._lock:
            if self._provider is None:
                self._provider = trace.get_tracer_provider()
                if self._url or isinstance(self._provider, trace.ProxyTracerProvider):
                    self._provider = _OwnProvider()
                    self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(self._url), _QUEUE))
            self._tracer = self._tracer or _tracer(self._provider)
            return self._tracer, isinstance(self._provider, _OwnProvider)


def export(
    store: Store, run_ids: Iterable[str], endpoint: str | None = None, *, since: float = 0, content: bool = False
) -> int:
    """Send what these runs, and all below them, finished at `since` or later. Gives the number of spans."""
    exporter, provider, ready = OTLPSpanExporter(_traces_url(endpoint)), _OwnProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(ready))
    if isinstance(tracer := _tracer(provider), trace.NoOpTracer):
        raise SetupError("OTEL_SDK_DISABLED is set, so no span can be exported.")
    sent = 0

    def send() -> None:
        nonlocal sent
        if (batch := ready.get_finished_spans()) and exporter.export(batch) is not SpanExportResult.SUCCESS:
            raise GoppiError(f"The OTLP receiver took {sent:,} spans and no more; check the endpoint and its headers.")
        sent += len(batch)
        ready.clear()

    try:
        roots = (span for run_id in run_ids for span in _finished(store, run_id) if span.end >= since)
        made = (None for root in roots for _ in _emit(tracer, root, context.Context(), content=content))
        for count, _ in enumerate(made, 1):
            if not count % _BATCH:
                send()
        send()
    finally:
        exporter.shutdown()  # type: ignore[no-untyped-call]
        provider.shutdown()
    return sent


def _finished(store: Store, run_id: str) -> Iterator[Span]:
    """Each run of a map or a workflow has traces of its own."""
    with suppress(NotFound):  # It was announced and never began, or has just been pruned.
        stored = store.load(run_id)
        if stored.started.kind != "agent":
            for child in stored.state().children.tallies:
                yield from _finished(store, child)
            return
        spans, found = Spans(store, stored), stretches(stored.entries)
        yield from map(spans.of, found[:-1] if stored.is_claimed and found and not found[-1].ended else found)


def _emit(tracer: trace.Tracer, span: Span, parent: context.Context, *, content: bool) -> Iterator[None]:
    """Yields once for each span that it has ended."""
    attributes = span.attributes | span.content if content else span.attributes
    kind = trace.SpanKind.CLIENT if span.is_request else trace.SpanKind.INTERNAL
    _key.set(span.key)
    present = {name: value for name, value in attributes.items() if value is not None}
    made = tracer.start_span(span.name, parent, kind, present, start_time=_nanoseconds(span.start))
    if "error.type" in present:
        made.set_status(trace.StatusCode.ERROR)
    made.end(_nanoseconds(span.end))
    yield
    for child in span.children:
        yield from _emit(tracer, child, trace.set_span_in_context(made, parent), content=content)


class _JournalIds(IdGenerator):
    """The same span has the same id however often it is exported, so a backend can tell."""

    def generate_span_id(self) -> int:
        return int(_key.get()[:16], 16)

    def generate_trace_id(self) -> int:
        return int(_key.get(), 16)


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
