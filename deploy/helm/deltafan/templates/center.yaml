{{- if .Values.center.enabled }}
{{- $center := list . "center" }}
{{- $name := printf "%s-center" (include "deltafan.name" .) }}
{{- if and (gt (int .Values.center.replicas) 1) (not .Values.center.postgres.secret) }}
{{- fail "several centers need one store: set center.postgres.secret" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "deltafan.labels" $center | nindent 4 }}
spec:
  serviceName: {{ $name }}-pods
  replicas: {{ .Values.center.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "deltafan.selector" $center | nindent 6 }}
  template:
    metadata:
      labels: {{- include "deltafan.labels" $center | nindent 8 }}
    spec:
      {{- include "deltafan.pod" $center | nindent 6 }}
      containers:
        - name: center
          {{- include "deltafan.container" $center | nindent 10 }}
            {{- if .Values.center.postgres.tlsSecret }}
            - { name: postgres, mountPath: /etc/deltafan/postgres, readOnly: true }
            {{- end }}
          args:
            - --keys=/etc/deltafan/keys
            - --http=0.0.0.0:7400
            - --quic=0.0.0.0:7401
            {{- if .Values.center.postgres.secret }}
            - --advertise=$(POD_NAME).{{ $name }}-pods:7401
            {{- end }}
            {{- include "deltafan.args" $center | nindent 12 }}
          env:
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            {{- with .Values.center.postgres.secret }}
            - name: DELTAFAN_STORE
              valueFrom: { secretKeyRef: { name: {{ quote . }}, key: url } }
            {{- end }}
          ports:
            - { name: http, containerPort: 7400 }
            - { name: link, containerPort: 7401, protocol: UDP }
            - { name: link-tcp, containerPort: 7401, protocol: TCP }
      volumes:
        - name: keys
          secret: { secretName: {{ quote .Values.keysSecret }}, defaultMode: 0440 }
        {{- with .Values.tls.secret }}
        - name: tls
          secret: { secretName: {{ quote . }}, defaultMode: 0440 }
        {{- end }}
        {{- with .Values.center.postgres.tlsSecret }}
        - name: postgres
          secret: { secretName: {{ quote . }}, defaultMode: 0440 }
        {{- end }}
        {{- if .Values.center.postgres.secret }}
        - { name: data, emptyDir: {} }
        {{- end }}
  {{- if not .Values.center.postgres.secret }}
  volumeClaimTemplates: {{- include "deltafan.volumeClaim" $center | nindent 4 }}
  {{- end }}
{{- end }}
