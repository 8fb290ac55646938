{{- if .Values.ingress.enabled }}
{{- $host := (urlParse .Values.url).hostname | lower }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "tailtuner.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailtuner.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecretName }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "tailtuner.name" . }}, port: {name: http}}
{{- end }}
