{{- if not .Values.maintenance }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "tailtuner.name" . }}-migration
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailtuner.labels" . | nindent 4 }}
  annotations:
    {{- /* Before a rollback it runs the earlier image, which refuses a newer database while the pods still serve. */}}
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ int .Values.migration.timeoutSeconds }}
  ttlSecondsAfterFinished: 86400
  template:
    {{- include "tailtuner.pod" (list . "migration" dict) | nindent 4 }}
      restartPolicy: Never
      containers:
        - {{ include "tailtuner.container" (list . "migration") | indent 10 | trim }}
          command: [tailtuner, migrate]
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
