"""A discrete-event simulator of replicas behind traffic policies."""
