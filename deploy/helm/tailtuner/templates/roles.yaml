{{- /*
Workers get deploy/kubernetes-role.yaml. The web server and beat only read what is named, as when a target is saved.
*/}}
{{- $name := include "tailtuner.name" . }}
{{- range $account := empty .Values.deployments | ternary list (list "worker" "reader") }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-{{ $account }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "tailtuner.labels" $ | nindent 4 }}
automountServiceAccountToken: false
{{- range $.Values.deployments }}
{{- $role := printf "%s:%s-%s:%s" $.Release.Namespace $name $account .name | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ quote .namespace }}
  labels: {{- include "tailtuner.labels" $ | nindent 4 }}
rules:
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [{{ quote .name }}]
    verbs: [get{{ if and .patch (eq $account "worker") }}, patch{{ end }}]
  {{- with .inferenceService }}
  - {apiGroups: [serving.kserve.io], resources: [inferenceservices], resourceNames: [{{ quote . }}], verbs: [get]}
  {{- end }}
  {{- if eq $account "worker" }}
  - {apiGroups: [apps], resources: [replicasets], verbs: [list]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  {{- if .podMetrics }}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ quote .namespace }}
  labels: {{- include "tailtuner.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-{{ $account }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
