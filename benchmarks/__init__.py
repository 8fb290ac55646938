"""Measures: workloads, load, streams, records, statistics, engines and launchers."""
