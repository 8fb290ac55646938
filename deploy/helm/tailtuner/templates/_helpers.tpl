{{- define "tailtuner.name" -}}
{{ contains "tailtuner" .Release.Name | ternary .Release.Name (printf "%s-tailtuner" .Release.Name) | trunc 53 | trimSuffix "-" }}
{{- end }}

{{- define "tailtuner.selector" -}}
app.kubernetes.io/name: tailtuner
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tailtuner.labels" -}}
{{ include "tailtuner.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Each secret variable, with the name and key of its Secret. */}}
{{- define "tailtuner.secrets" }}
{{- $secrets := .Values.secrets | default dict }}
{{- $variables := concat (list "TAILTUNER_SECRET_KEY" "DATABASE_URL" "REDIS_URL") (keys $secrets) }}
{{- if .Values.serviceMonitor.enabled }}
{{- $variables = append $variables "TAILTUNER_METRICS_TOKEN" }}
{{- end }}
{{- range uniq $variables }}
{{- $given := get $secrets . | default dict }}
{{ . }}: {{ dict "name" ($given.name | default $.Values.secretName) "key" ($given.key | default .) | toJson }}
{{- end }}
{{- end }}

{{/* A pod's metadata and spec, from a list of the chart's context, the component and more labels. */}}
{{- define "tailtuner.pod" -}}
{{- $ := first . }}
{{- $component := index . 1 -}}
metadata:
  labels:
    {{- $ours := merge (dict "app.kubernetes.io/component" $component) (last .) (include "tailtuner.labels" $ | fromYaml) }}
    {{- merge $ours ($.Values.podLabels | default dict) | toYaml | nindent 4 }}
  {{- with $.Values.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- if and $.Values.deployments (ne $component "migration") }}
  serviceAccountName: {{ include "tailtuner.name" $ }}-{{ eq $component "worker" | ternary "worker" "reader" }}
  automountServiceAccountToken: true
  {{- else }}
  automountServiceAccountToken: false
  {{- end }}
  {{- /* A Service's variables, such as VLLM_PORT=tcp://..., would reach the servers that a worker launches. */}}
  enableServiceLinks: false
  {{- /* The pause container is then process 1, and reaps the orphans that launched servers leave. */}}
  shareProcessNamespace: true
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  {{- range $key, $value := pick $.Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
  {{- with $value }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  volumes:
    - {name: home, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
    {{- range $.Values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{/* What all containers share, from a list of the chart's context and the component. */}}
{{- define "tailtuner.container" -}}
{{- $ := first . }}
{{- $name := include "tailtuner.name" $ }}
{{- $service := printf "%s.%s" $name $.Release.Namespace }}
{{- $given := $.Values.env | default dict }}
{{- $hosts := list $name $service (print $service ".svc") (print $service ".svc.cluster.local") $given.TAILTUNER_ALLOWED_HOSTS }}
{{- $origins := list $.Values.url $given.TAILTUNER_TRUSTED_ORIGINS }}
{{- $env := dict "TAILTUNER_LOG_TO_STDERR" "1" "TAILTUNER_ALLOWED_HOSTS" (compact $hosts | join ",") "TAILTUNER_TRUSTED_ORIGINS" (compact $origins | join ",") -}}
name: {{ last . }}
image: {{ printf "%s:%s" $.Values.image.repository $.Values.image.tag | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
env:
  {{- range $variable, $reference := include "tailtuner.secrets" $ | fromYaml }}
  - name: {{ $variable | quote }}
    valueFrom: {secretKeyRef: {{ toJson $reference }}}
  {{- end }}
  {{- range $variable, $value := merge $env $given }}
  - name: {{ $variable | quote }}
    value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
resources: {{ (get $.Values (last .)).resources | toJson }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
volumeMounts:
  - {name: home, mountPath: /var/lib/tailtuner}
  - {name: tmp, mountPath: /tmp}
  {{- range $.Values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/*
For a worker or beat. A check starts Python beside the load generator, so it is rare, and there is no readiness probe.
It also fails while the database is away, which a restart would not mend: that does not count.
*/}}
{{- define "tailtuner.checks" -}}
startupProbe:
  exec: {command: [tailtuner, {{ . }}, --check]}
  periodSeconds: 5
  timeoutSeconds: 30
  failureThreshold: 60
livenessProbe:
  exec: {command: [sh, -c, "tailtuner {{ . }} --check || ! tailtuner user list >/dev/null"]}
  periodSeconds: 60
  timeoutSeconds: 50
  failureThreshold: 3
{{- end }}
