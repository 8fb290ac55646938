"""Settings as code: one YAML file of SLOs, workloads, targets, gateways, monitors, schedules and receivers."""
