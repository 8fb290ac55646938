"""Settings as code: one YAML file that holds targets, SLOs, workloads, schedules, monitors and receivers."""
