apiVersion: v2
name: tailtuner
description: The tailtuner console, with its workers and beat, on your PostgreSQL and Redis
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
