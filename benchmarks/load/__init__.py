"""The load generator: processes that send requests on schedule and time the replies."""
