{{- /*
A Deployment for each worker, so that each keeps its host name: a server or an SSH tunnel that a worker started is read and
restarted only under that name. A StatefulSet would not replace the pod of a lost node, and would upgrade one at a time.
*/}}
{{- range $number := until (.Values.maintenance | ternary 1 .Values.worker.replicas | int) }}
{{- $name := printf "%s-worker-%d" (include "tailtuner.name" $) $number }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "tailtuner.labels" $ | nindent 4 }}
spec:
  replicas: 1
  strategy:
    {{- /* The old pod is told to end at once, and the new one starts while it does, so monitors are soon read again. */}}
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "tailtuner.selector" $ | nindent 6 }}
      tailtuner/worker: "{{ $number }}"
  template:
    {{- include "tailtuner.pod" (list $ "worker" (dict "tailtuner/worker" (toString $number))) | nindent 4 }}
      hostname: {{ replace "." "-" $name }}
      terminationGracePeriodSeconds: {{ int $.Values.worker.terminationGracePeriodSeconds }}
      containers:
        - {{ include "tailtuner.container" (list $ "worker") | indent 10 | trim }}
          {{- if $.Values.maintenance }}
          command: [sleep, infinity]
          {{- else }}
          command: [tailtuner, worker, --concurrency, "{{ $.Values.worker.concurrency }}"{{ range $.Values.worker.queues }}, --queue, {{ quote . }}{{ end }}]
          {{- include "tailtuner.checks" "worker" | nindent 10 }}
          {{- end }}
{{- end }}
