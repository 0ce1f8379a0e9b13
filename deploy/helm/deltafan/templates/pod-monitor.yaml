{{- if .Values.podMonitor.tokenSecret }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "deltafan.name" . }}
  labels: {{ toJson .Values.podMonitor.labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: deltafan
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  # The alert for a target that is down knows these pods by it.
  podTargetLabels: [app.kubernetes.io/name]
  podMetricsEndpoints:
    - port: http
      authorization:
        credentials: { name: {{ quote .Values.podMonitor.tokenSecret }}, key: token }
      {{- if .Values.tls.secret }}
      scheme: https
      tlsConfig: {{ toJson .Values.podMonitor.tlsConfig }}
      {{- end }}
{{- end }}
