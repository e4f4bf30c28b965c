"""What differs between the places that serve Claude."""

from dataclasses import dataclass

from goppi.core.entries import PlatformName as PlatformName

_MB = 2**20


@dataclass(frozen=True, kw_only=True)
class Platform:
    name: PlatformName
    request_bytes: int
    image_bytes: int  # Of one image, as base64.
    takes_links: bool  # Whether an image or a document may be a URL or an uploaded file.


CLAUDE = Platform(name="claude", request_bytes=128 * _MB, image_bytes=10 * _MB, takes_links=True)
BEDROCK = Platform(name="bedrock", request_bytes=20 * _MB, image_bytes=5 * _MB, takes_links=False)
VERTEX = Platform(name="vertex", request_bytes=30 * _MB, image_bytes=5 * _MB, takes_links=False)
FOUNDRY = Platform(name="foundry", request_bytes=128 * _MB, image_bytes=10 * _MB, takes_links=True)
PLATFORMS = {platform.name: platform for platform in (CLAUDE, BEDROCK, VERTEX, FOUNDRY)}
