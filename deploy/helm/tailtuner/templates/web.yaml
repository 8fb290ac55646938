{{- $name := include "tailtuner.name" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-web
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailtuner.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.maintenance | ternary 0 .Values.web.replicas }}
  selector:
    matchLabels: {{- include "tailtuner.selector" . | nindent 6 }}
      app.kubernetes.io/component: web
  template:
    {{- include "tailtuner.pod" (list . "web" dict) | nindent 4 }}
      containers:
        - {{ include "tailtuner.container" (list . "web") | indent 10 | trim }}
          command: [tailtuner, web, --host, 0.0.0.0, --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
          {{- /* The console always answers to localhost, whatever address a mesh or a node gives the pod. */}}
          startupProbe:
            httpGet: {path: /healthz, port: http, httpHeaders: [{name: Host, value: localhost}]}
            periodSeconds: 2
            timeoutSeconds: 15
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /healthz, port: http, httpHeaders: [{name: Host, value: localhost}]}
            timeoutSeconds: 15
          livenessProbe:
            {{- /* A file, which needs no database. The second header spares it the redirect to HTTPS. */}}
            httpGet:
              path: /static/icon.svg
              port: http
              httpHeaders: [{name: Host, value: localhost}, {name: X-Forwarded-Proto, value: https}]
            periodSeconds: 30
            timeoutSeconds: 15
            failureThreshold: 4
          lifecycle:
            {{- /* Requests still arrive until every proxy has heard that the pod is going. */}}
            preStop: {exec: {command: [sleep, "5"]}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailtuner.labels" . | nindent 4 }}
spec:
  selector: {{- include "tailtuner.selector" . | nindent 4 }}
    app.kubernetes.io/component: web
  ports:
    - {name: http, port: 8000, targetPort: http}
