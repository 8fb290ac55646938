apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tailtuner.name" . }}-beat
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailtuner.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.maintenance | ternary 0 1 }}
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tailtuner.selector" . | nindent 6 }}
      app.kubernetes.io/component: beat
  template:
    {{- include "tailtuner.pod" (list . "beat" dict) | nindent 4 }}
      containers:
        - {{ include "tailtuner.container" (list . "beat") | indent 10 | trim }}
          command: [tailtuner, beat]
          {{- include "tailtuner.checks" "beat" | nindent 10 }}
