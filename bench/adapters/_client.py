"""The one shared SDK client that every adapter built on the SDK is given."""

from anthropic import DEFAULT_MAX_RETRIES, AsyncAnthropic, DefaultAioHttpClient

from bench.interface import API_KEY, Config

_PATIENT = 30


def sdk_client(cfg: Config) -> AsyncAnthropic:
    """Option `aiohttp` swaps the SDK's default httpx2 transport for its aiohttp one."""
    return AsyncAnthropic(
        api_key=API_KEY,
        base_url=cfg.base_url,
        max_retries=_PATIENT if "patient" in cfg.options else DEFAULT_MAX_RETRIES if "defaults" in cfg.options else 0,
        open_telemetry=False,
        http_client=DefaultAioHttpClient() if "aiohttp" in cfg.options else None,
    )
