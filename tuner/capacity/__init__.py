"""Capacity on simulated replicas: the traffic that a fleet takes, and the fleet that some traffic needs."""
