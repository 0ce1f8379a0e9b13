{{/* Each template but the first takes (list $ COMPONENT), where COMPONENT is "center" or "relay". */}}

{{/* Short enough for the suffixes that Services and StatefulSets add. */}}
{{- define "deltafan.name" -}}
{{- .Release.Name | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{- define "deltafan.selector" -}}
app.kubernetes.io/name: deltafan
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "deltafan.labels" -}}
{{ include "deltafan.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "deltafan.pod" -}}
{{- $root := first . -}}
{{- $values := get $root.Values (last .) -}}
automountServiceAccountToken: false
# Kubernetes would set DELTAFAN_… variables for Services, and the servers read such names as settings.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add $values.drainSeconds 10 }}
imagePullSecrets: {{ toJson $root.Values.image.pullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "deltafan.selector" . | nindent 8 }}
{{- end -}}

{{- define "deltafan.container" -}}
{{- $root := first . -}}
{{- $scheme := $root.Values.tls.secret | empty | ternary "HTTP" "HTTPS" -}}
image: {{ printf "%s:%s" $root.Values.image.repository (toString (or $root.Values.image.tag $root.Chart.AppVersion)) | quote }}
command: [deltafan-{{ last . }}]
resources: {{ toJson (get $root.Values (last .)).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
# A large store or cache takes a while to load.
startupProbe:
  httpGet: { path: /healthz, port: http, scheme: {{ $scheme }} }
  periodSeconds: 2
  failureThreshold: 150
livenessProbe:
  httpGet: { path: /healthz, port: http, scheme: {{ $scheme }} }
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: { path: /readyz, port: http, scheme: {{ $scheme }} }
  periodSeconds: 2
  timeoutSeconds: 2
# Lets the pod leave its Service before the drain sends clients back to that Service.
lifecycle:
  preStop:
    sleep: { seconds: 5 }
volumeMounts:
  - { name: data, mountPath: /var/lib/deltafan }
  - { name: keys, mountPath: /etc/deltafan/keys, readOnly: true }
  {{- if $root.Values.tls.secret }}
  - { name: tls, mountPath: /etc/deltafan/tls, readOnly: true }
  {{- end }}
{{- end -}}

{{- define "deltafan.args" -}}
{{- $root := first . -}}
{{- $values := get $root.Values (last .) -}}
# Below the volume's root, which holds lost+found and belongs to root.
- --data=/var/lib/deltafan/{{ last . }}
- --drain={{ $values.drainSeconds }}s
- --log-json
{{- if $root.Values.tls.secret }}
- --tls-cert=/etc/deltafan/tls/tls.crt
- --tls-key=/etc/deltafan/tls/tls.key
{{- else if $root.Values.tls.behindProxy }}
- --behind-proxy
{{- else }}
{{- fail "tokens would travel in the clear: set tls.secret, or tls.behindProxy if a proxy terminates TLS" }}
{{- end }}
{{- range $values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end -}}

{{- define "deltafan.volumeClaim" -}}
{{- $volume := (get (first .).Values (last .)).volume -}}
- metadata: { name: data }
  spec:
    accessModes: [ReadWriteOnce]
    {{- with $volume.storageClass }}
    storageClassName: {{ quote . }}
    {{- end }}
    resources:
      requests: { storage: {{ $volume.size }} }
{{- end -}}
