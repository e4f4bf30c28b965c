"""The Messages API: requests, streams, failures, models, prices and transports."""
