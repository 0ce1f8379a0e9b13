{{- if .Values.relay.enabled }}
{{- $relay := list . "relay" }}
{{- $release := include "deltafan.name" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $release }}-relay
  labels: {{- include "deltafan.labels" $relay | nindent 4 }}
spec:
  serviceName: {{ $release }}-relay-pods
  replicas: {{ .Values.relay.replicas }}
  podManagementPolicy: Parallel
  # An upgrade waits for the edges of one relay to settle before it moves the next one's.
  minReadySeconds: 10
  selector:
    matchLabels: {{- include "deltafan.selector" $relay | nindent 6 }}
  template:
    metadata:
      labels: {{- include "deltafan.labels" $relay | nindent 8 }}
    spec:
      {{- include "deltafan.pod" $relay | nindent 6 }}
      containers:
        - name: relay
          {{- include "deltafan.container" $relay | nindent 10 }}
          args:
            # Another cluster may have a pod of this name, so a random suffix is added, and kept on the volume.
            - --name-prefix={{ .Values.relay.region }}-$(POD_NAME)
            - --region={{ .Values.relay.region }}
            - --listen=0.0.0.0:7410
            {{- if .Values.relay.linkService.enabled }}
            - --quic=0.0.0.0:7401
            {{- end }}
            - --token-file=/etc/deltafan/keys/relay.token
            {{- range .Values.relay.centers }}
            - {{ printf "--center=%s" . | quote }}
            {{- else }}
            {{- if not .Values.center.enabled }}
            {{- fail "the relays have no center: set relay.centers, or center.enabled" }}
            {{- end }}
            {{- range until (int .Values.center.replicas) }}
            - --center={{ $release }}-link-{{ . }}:7401
            {{- end }}
            {{- end }}
            {{- include "deltafan.args" $relay | nindent 12 }}
          env:
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            {{- if dig "limits" "cpu" "" .Values.relay.resources }}
            - name: DELTAFAN_THREADS
              valueFrom: { resourceFieldRef: { resource: limits.cpu, divisor: "1" } }
            {{- end }}
          ports:
            - { name: http, containerPort: 7410 }
            {{- if .Values.relay.linkService.enabled }}
            - { name: link, containerPort: 7401, protocol: UDP }
            - { name: link-tcp, containerPort: 7401, protocol: TCP }
            {{- end }}
      volumes:
        - name: keys
          secret:
            secretName: {{ quote .Values.keysSecret }}
            defaultMode: 0440
            items: [{ key: relay.token, path: relay.token }]
        {{- with .Values.tls.secret }}
        - name: tls
          secret: { secretName: {{ quote . }}, defaultMode: 0440 }
        {{- end }}
  volumeClaimTemplates: {{- include "deltafan.volumeClaim" $relay | nindent 4 }}
{{- end }}
