{{- /* What values.schema.json could refuse only without a remedy, since a schema has no messages of its own. */}}
{{- if not (and .Values.image.repository .Values.image.tag) }}
{{- fail "No image is named, and none is published. Build the Dockerfile, push it, and set image.repository and image.tag." }}
{{- end }}

{{- /* Empty with no cluster to ask, as under `helm template`. */}}
{{- $seen := lookup "v1" "Secret" .Release.Namespace "" }}
{{- $stored := dict }}
{{- range $seen.items }}
{{- $_ := set $stored .metadata.name (.data | default dict) }}
{{- end }}
{{- $secrets := include "tailtuner.secrets" . | fromYaml }}
{{- range $variable, $at := $secrets }}
{{- if not $at.name }}
{{- fail (printf "No Secret is named for %s. Create one with that key, as docs/run-on-kubernetes.md shows, and set secretName to its name." $variable) }}
{{- else if and $seen (not (hasKey $stored $at.name)) }}
{{- fail (printf "The namespace %s has no Secret %s, which is to hold %s. Create it first, as docs/run-on-kubernetes.md shows." $.Release.Namespace $at.name $variable) }}
{{- else if and $seen (not (dig $at.name $at.key "" $stored)) }}
{{- fail (printf "The Secret %s has nothing under the key %s. Add that, or say where it is in secrets.%s.name and .key." $at.name $at.key $variable) }}
{{- end }}
{{- end }}

{{- range $variable, $value := .Values.env }}
{{- if or (hasKey $secrets $variable) (regexMatch "(^|_)(KEY|TOKEN|SECRET|PASSWORD)$|^PGPASSWORD$" $variable) (regexMatch "://[^/]*@" (toString $value)) }}
{{- fail (printf "env.%s is a secret, and Helm stores values in clear. Put it in a Secret, and list it under secrets." $variable) }}
{{- end }}
{{- end }}

{{- if and .Values.ingress.enabled (not .Values.url) }}
{{- fail "The ingress has no host. Set url to the console's address, such as https://tailtuner.example.com" }}
{{- else if and .Values.ingress.enabled .Values.ingress.tlsSecretName (hasPrefix "http:" .Values.url) }}
{{- fail "The ingress has a certificate, but url begins with http://, so cookies would not be marked secure. Write https://" }}
{{- end }}
