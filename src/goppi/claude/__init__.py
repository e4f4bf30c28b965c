"""The Messages API: requests, streams, errors, models, prices, rate limits, repairs and transports."""
