{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "tailtuner.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "tailtuner.labels" . | fromYaml) (.Values.serviceMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tailtuner.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {{ (include "tailtuner.secrets" . | fromYaml).TAILTUNER_METRICS_TOKEN | toJson }}
      {{- /* Every pod reports the whole database, so a sum would count it twice. These make all pods one target. */}}
      relabelings:
        - {action: replace, targetLabel: __address__, replacement: "{{ include "tailtuner.name" . }}.{{ .Release.Namespace }}.svc:8000"}
        - {action: labeldrop, regex: pod}
        {{- /* The dashboard tells installations apart by it. */}}
        - {action: replace, targetLabel: job, replacement: "{{ .Release.Namespace }}/{{ include "tailtuner.name" . }}"}
{{- end }}
