"""How an agent reaches the API: by itself, or as a subagent through its parent."""

from weakref import WeakKeyDictionary

from goppi.claude.headers import merged
from goppi.claude.transports import connect
from goppi.claude.transports.base import Transport

_Options = tuple[object, str | None, str | None, dict[str, str]]  # The arguments of `connect`.
_made_from: WeakKeyDictionary[Transport, _Options] = WeakKeyDictionary()


class Connection:
    """Each transport is made on first use and then kept, so that all runs share its sockets."""

    def __init__(self, client: object, base_url: str | None, api_key: str | None, headers: dict[str, str]) -> None:
        self.is_own = bool(client or base_url or api_key)  # Whether the agent names its own server or key.
        self._options = (client, base_url, api_key, headers)
        self._headers = headers
        self._transport: Transport | None = None
        self._by_parent: WeakKeyDictionary[Transport, Transport] = WeakKeyDictionary()

    def transport(self) -> Transport:
        self._transport = self._transport or _connect(self._options)
        return self._transport

    def below(self, parent: Transport) -> Transport:
        """A subagent that names no server or key uses its parent's, and adds its own headers to the parent's."""
        if self.is_own:
            return self.transport()
        if not self._headers or parent not in _made_from:  # A scripted model has no HTTP headers.
            return parent
        if parent not in self._by_parent:
            client, base_url, api_key, headers = _made_from[parent]
            self._by_parent[parent] = _connect((client, base_url, api_key, merged(headers, self._headers)))
        return self._by_parent[parent]


def _connect(options: _Options) -> Transport:
    transport = connect(*options)
    if transport is not options[0]:  # An entry whose value holds its own key would never be freed.
        _made_from[transport] = options
    return transport
