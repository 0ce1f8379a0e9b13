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

{{- /* Only the active center takes relays, so they must be able to dial each center, not any one. */}}
{{- if .Values.center.enabled }}
{{- range until (int .Values.center.replicas) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "deltafan.name" $ }}-link-{{ . }}
  labels: {{- include "deltafan.labels" (list $ "center") | nindent 4 }}
  annotations: {{ toJson $.Values.center.linkService.annotations }}
spec:
  type: {{ $.Values.center.linkService.type }}
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: {{ include "deltafan.name" $ }}-center-{{ . }}
  ports:
    - { name: link, port: 7401, targetPort: link, protocol: UDP }
    {{- if $.Values.center.linkService.tcp }}
    - { name: link-tcp, port: 7401, targetPort: link-tcp, protocol: TCP }
    {{- end }}
{{- end }}
{{- end }}
