"""The usage that the stand-in reports: its own token counts, and how the prompt cache divides them."""

from dataclasses import dataclass
from hashlib import blake2b

import msgspec

from goppi.core.values import Json, as_blocks, encode, unmarked
from goppi.testing.rules import THINKING, Refused, path_of, require

_MEDIA_TOKENS = 1_600
_LOOK_BACK = 20  # From each marker, the API looks back this many positions for an entry.
_LIFETIMES = {"5m": 300, "1h": 3600}
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def text_tokens(text: str) -> int:
    """Four ASCII characters count as one token, and so does any other single character."""
    plain = len(text) if text.isascii() else len(text.encode("ascii", "ignore"))
    return (plain + 3) // 4 + len(text) - plain


def as_text(value: Json | str) -> str:
    """A script may give a call's arguments as an object, or as text that is to be sent as it is."""
    return value if isinstance(value, str) else encode(value).decode()


def block_tokens(block: Json) -> int:
    match block.get("type"):
        case "text":
            return text_tokens(block["text"])
        case "thinking":
            return text_tokens(block["thinking"])
        case "tool_result":
            return 5 + sum(map(block_tokens, as_blocks(block.get("content", ""))))
        case "tool_use":
            return 5 + text_tokens(block["name"] + as_text(block["input"]))
        case "image" | "document" if block["source"]["type"] != "text":
            return _MEDIA_TOKENS
        case "fallback":
            return 0
    return text_tokens(encode(block).decode())


@dataclass(frozen=True, slots=True, kw_only=True)
class Position:
    """One tool or block of a request. The API sees a request as a sequence of these."""

    section: str  # "tools", "system", or a message's role.
    block: Json
    data: bytes  # The block as bytes, without its cache marker.
    tokens: int


def positions_of(body: Json) -> list[Position]:
    """The request in the order in which it is cached. Deferred tools are not part of the prefix."""
    blocks = [("tools", tool) for tool in body.get("tools", ()) if not tool.get("defer_loading")]
    blocks += [("system", block) for block in as_blocks(body.get("system") or [])]
    blocks += [(m["role"], block) for m in body["messages"] for block in as_blocks(m.get("content") or [])]
    deferred = {tool.get("name"): tool for tool in body.get("tools", ()) if tool.get("defer_loading")}
    return [position(section, _loaded(block, deferred) if deferred else block) for section, block in blocks]


def _loaded(block: Json, deferred: dict[str, Json]) -> Json:
    """Add the definition of each deferred tool that the block refers to, because the model reads it there."""
    if block.get("type") == "tool_reference":
        return block | {"definition": deferred.get(block["tool_name"])}
    if block.get("type") == "tool_result" and isinstance(block.get("content"), list):
        return block | {"content": [_loaded(part, deferred) for part in block["content"]]}
    if block.get("type") == "tool_search_tool_result":
        return block | {"loaded": [_loaded(part, deferred) for part in block["content"].get("tool_references", ())]}
    return block


def position(section: str, block: Json) -> Position:
    bare = unmarked(block) if "cache_control" in block else block
    return Position(
        section=section, block=block, data=section.encode() + _encode_sorted(bare), tokens=block_tokens(bare)
    )


def chain(previous: bytes, data: bytes) -> bytes:
    """The hash of a prefix, from the hash of what came before and the next bytes."""
    return blake2b(previous + data, digest_size=12).digest()


@dataclass(kw_only=True)
class Lookup:
    """What one request reads from the cache, and what it will write."""

    usage: Json
    writes: dict[bytes, int]  # The lifetime of each entry that it writes or renews, by prefix.
    prefixes: list[bytes]
    outline: _Outline


@dataclass(frozen=True, slots=True, kw_only=True)
class _Outline:
    """Enough of a request to say where a later one first differs from it."""

    parts: dict[str, bytes]  # The model, the tools and the system prompt.
    length: int
    prefix: bytes
    tokens: int


class PromptCache:
    """The API's prompt cache. Entries are written only at markers, and each has a lifetime."""

    def __init__(self, *, collapses_runs: bool = True) -> None:
        self._collapses_runs = collapses_runs  # If so, consecutive calls or results count as one position.
        self._entries: dict[bytes, tuple[float, int]] = {}  # When each expires, and its lifetime.
        self._outlines: dict[str, _Outline] = {}  # By message id.

    def look_up(self, body: Json, positions: list[Position], minimum: int, now: float, *, cites: bool) -> Lookup:
        """`cites` says that citations are enabled, which changes the system prompt that the model sees."""
        markers = _markers(body, positions)
        prefixes, totals, steps = self._prefixes(body, positions, cites)
        hit = -1
        for marker in markers:
            for index in range(marker, hit, -1):
                if steps[marker] - steps[index] >= _LOOK_BACK:
                    break
                if self._entries.get(prefixes[index], (now,))[0] > now:
                    hit = index
                    break
        writes = {}
        for index in {hit, *(marker for marker in markers if marker < hit)} - {-1}:
            if (entry := self._entries.get(prefixes[index])) and entry[0] > now:
                writes[prefixes[index]] = entry[1]

        read = totals[hit] if hit >= 0 else 0
        covered = read
        written = {"5m": 0, "1h": 0}
        for marker, ttl in markers.items():
            if totals[marker] >= minimum and self._entries.get(prefixes[marker], (now,))[0] <= now:
                writes[prefixes[marker]] = _LIFETIMES[ttl]
                written[ttl] += max(0, totals[marker] - covered)
                covered = max(covered, totals[marker])
        usage = {
            "input_tokens": totals[-1] - covered,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": covered - read,
            "cache_creation": {f"ephemeral_{ttl}_input_tokens": tokens for ttl, tokens in written.items()},
        }
        parts = {"model": body["model"].encode()} | {
            section: chain(b"", b"".join(p.data for p in positions if p.section == section))
            for section in ("tools", "system")
        }
        outline = _Outline(parts=parts, length=len(prefixes), prefix=prefixes[-1], tokens=totals[-1])
        return Lookup(usage=usage, writes=writes, prefixes=prefixes, outline=outline)

    def diagnose(self, body: Json, lookup: Lookup, message_id: str) -> Json:
        """The `diagnostics` field of the response, if the request asked for it."""
        if "diagnostics" not in body:
            return {}
        self._outlines[message_id] = lookup.outline
        if (previous := body["diagnostics"].get("previous_message_id")) is None:
            return {"diagnostics": None}
        if (earlier := self._outlines.get(previous)) is None:
            return {"diagnostics": {"cache_miss_reason": {"type": "previous_message_not_found"}}}
        if lookup.prefixes[earlier.length - 1 : earlier.length] == [earlier.prefix]:
            return {"diagnostics": None}
        changed = next((name for name, part in earlier.parts.items() if part != lookup.outline.parts[name]), "messages")
        missed = max(0, earlier.tokens - lookup.usage["cache_read_input_tokens"])
        return {
            "diagnostics": {"cache_miss_reason": {"type": f"{changed}_changed", "cache_missed_input_tokens": missed}}
        }

    def store(self, lookup: Lookup, asked_at: float) -> None:
        """Entries can be read once the response begins, but their lifetime counts from the start of the request."""
        self._entries |= {prefix: (asked_at + lifetime, lifetime) for prefix, lifetime in lookup.writes.items()}

    def _prefixes(self, body: Json, positions: list[Position], cites: bool) -> tuple[list[bytes], list[int], list[int]]:
        """For each position: the hash of the prefix up to it, its tokens so far, and its step in the look-back."""
        salts = {
            "tools": [body["model"]],
            "system": [body["model"], cites, body.get("speed")],
            "messages": [body["model"], cites, *map(body.get, ("speed", "tool_choice", "thinking", "output_config"))],
        }
        encoded = {section: encode(salt) for section, salt in salts.items()}
        # Adding the first deferred tool changes the prefix, although the tool is not part of it.
        defers = any(tool.get("defer_loading") for tool in body.get("tools", ()))
        prefixes = [bytes(defers)]
        totals = [0]
        steps = [0]
        previous = None
        for position in positions:
            kind = position.block.get("type")
            same_run = self._collapses_runs and kind == previous and kind in ("tool_use", "tool_result")
            prefixes.append(chain(prefixes[-1], encoded.get(position.section, encoded["messages"]) + position.data))
            totals.append(totals[-1] + position.tokens)
            steps.append(steps[-1] + (not same_run))
            previous = kind
        return prefixes[1:], totals[1:], steps[1:]


def _markers(body: Json, positions: list[Position]) -> dict[int, str]:
    """The `ttl` of each marker, by position. Markers that break a rule are refused."""
    markers = {
        i: p.block["cache_control"].get("ttl", "5m") for i, p in enumerate(positions) if p.block.get("cache_control")
    }
    for block in (positions[i].block for i in markers):
        if block.get("type") in THINKING:
            raise Refused(f"{path_of(body, block)}.{block['type']}.cache_control: Extra inputs are not permitted")
    automatic = body.get("cache_control")
    results = (p.block.get("content") for p in positions if p.section == "user")
    nested = sum("cache_control" in part for parts in results if isinstance(parts, list) for part in parts)
    found = len(markers) + nested + bool(automatic)
    require(found <= 4, f"A maximum of 4 blocks with cache_control may be provided. Found {found}.")
    if automatic:
        last = max(i for i, p in enumerate(positions) if p.block.get("type") not in THINKING)
        ttl = automatic.get("ttl", "5m")
        require(markers.setdefault(last, ttl) == ttl, "cache_control: the last block has another ttl")
    in_order = list(markers.values()) == sorted(markers.values())
    require(in_order, "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block")
    return markers
