{{- range $component, $port := dict "center" 7400 "relay" 7410 }}
{{- $values := get $.Values $component }}
{{- $of := list $ $component }}
{{- if $values.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "deltafan.name" $ }}-{{ $component }}
  labels: {{- include "deltafan.labels" $of | nindent 4 }}
  annotations: {{ toJson $values.service.annotations }}
spec:
  type: {{ $values.service.type }}
  selector: {{- include "deltafan.selector" $of | nindent 4 }}
  ports:
    - { name: http, port: {{ $port }}, targetPort: http }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "deltafan.name" $ }}-{{ $component }}-pods
  labels: {{- include "deltafan.labels" $of | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "deltafan.selector" $of | nindent 4 }}
  ports:
    - { name: http, port: {{ $port }}, targetPort: http }
{{- end }}
{{- end }}

{{- /* Only the active center takes relays, so they must be able to dial each center, not any one. A relay
       likewise lists each parent. */}}
{{- range $component, $suffix := dict "center" "link" "relay" "relay-link" }}
{{- $values := get $.Values $component }}
{{- if and $values.enabled (or (eq $component "center") $values.linkService.enabled) }}
{{- range until (int $values.replicas) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "deltafan.name" $ }}-{{ $suffix }}-{{ . }}
  labels: {{- include "deltafan.labels" (list $ $component) | nindent 4 }}
  annotations: {{ toJson $values.linkService.annotations }}
spec:
  type: {{ $values.linkService.type }}
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: {{ include "deltafan.name" $ }}-{{ $component }}-{{ . }}
  ports:
    - { name: link, port: 7401, targetPort: link, protocol: UDP }
    {{- if $values.linkService.tcp }}
    - { name: link-tcp, port: 7401, targetPort: link-tcp, protocol: TCP }
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
