{{- range $component := list "center" "relay" }}
{{- $values := get $.Values $component }}
{{- if and $values.enabled (gt (int $values.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "deltafan.name" $ }}-{{ $component }}
  labels: {{- include "deltafan.labels" (list $ $component) | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "deltafan.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
