{{/*
Pod fragments that this chart's Deployment and a parent chart both include:
amqp-gate.container, amqp-gate.volumes, amqp-gate.podLabels and amqp-gate.gracePeriod.
*/}}

{{/* One list item: for `containers`, or in sidecar mode for `initContainers`. */}}
{{- define "amqp-gate.container" -}}
{{- $sidecar := eq .Values.mode "sidecar" -}}
{{- $image := .Values.image -}}
- name: amqp-gate
  {{- if $image.digest }}
  image: {{ print $image.repository "@" $image.digest | quote }}
  {{- else }}
  image: {{ print $image.repository ":" ($image.tag | default .Chart.AppVersion) | quote }}
  {{- end }}
  imagePullPolicy: {{ $image.pullPolicy }}
  {{- if $sidecar }}
  restartPolicy: Always
  {{- end }}
  args: [run, -c, /etc/amqp-gate/gate.yaml]
  env:
    - name: AMQP_GATE_HTTP_LISTEN
      value: {{ print .Values.http.host ":" (int .Values.http.port) | quote }}
    - {name: XDG_CACHE_HOME, value: /var/cache}
    {{- /* Triggers a rollout. Unlike an annotation, it needs nothing from a parent chart. */}}
    - name: SETTINGS_CHECKSUM
      value: {{ include "amqp-gate.restartSettings" . | sha256sum | quote }}
    {{- with .Values.env }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with .Values.envFrom }}
  envFrom: {{- toYaml . | nindent 4 }}
  {{- end }}
  ports:
    - {name: gate-http, containerPort: {{ int .Values.http.port }}}
    {{- with include "amqp-gate.edgePort" . }}
    - {name: gate-amqp, containerPort: {{ . }}}
    {{- end }}
  startupProbe:
    httpGet: {path: /healthz, port: gate-http}
    periodSeconds: 1
    failureThreshold: 120
  livenessProbe:
    httpGet: {path: /healthz, port: gate-http}
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 6
  {{- /* /readyz waits for the broker, which must not keep a service's pod unready. */}}
  {{- if not $sidecar }}
  readinessProbe:
    httpGet: {path: /readyz, port: gate-http}
    periodSeconds: 5
    timeoutSeconds: 5
  {{- end }}
  terminationMessagePolicy: FallbackToLogsOnError
  resources: {{- toYaml .Values.resources | nindent 4 }}
  securityContext: {{- toYaml .Values.securityContext | nindent 4 }}
  volumeMounts:
    {{- /* The kubelet never updates a subPath mount. It creates the nested mount points itself. */}}
    - {name: amqp-gate-settings, mountPath: /etc/amqp-gate, readOnly: true}
    - {name: amqp-gate-cache, mountPath: /var/cache/amqp-gate}
    {{- if include "amqp-gate.mountsSchemas" . }}
    - {name: amqp-gate-schemas, mountPath: /etc/amqp-gate/schemas, readOnly: true}
    {{- end }}
    {{- range $index, $name := .Values.secrets }}
    - {name: amqp-gate-secret-{{ $index }}, mountPath: /etc/amqp-gate/secrets/{{ $name }}, readOnly: true}
    {{- end }}
{{- end }}

{{- define "amqp-gate.volumes" -}}
{{- $name := include "amqp-gate.fullname" . -}}
- name: amqp-gate-settings
  configMap:
    name: {{ tpl .Values.existingSettings . | default (print $name "-settings") | quote }}
    items: [{key: gate.yaml, path: gate.yaml}]
- name: amqp-gate-cache
  {{- toYaml (.Values.cacheVolume | default (dict "emptyDir" dict)) | nindent 2 }}
{{- if include "amqp-gate.mountsSchemas" . }}
- name: amqp-gate-schemas
  configMap:
    name: {{ tpl .Values.existingSchemas . | default (print $name "-schemas") | quote }}
    {{- if eq (include "amqp-gate.schemaLayout" .) "listed" }}
    items:
      {{- range $path, $_ := .Values.schemas }}
      - {key: {{ include "amqp-gate.schemaKey" $path | quote }}, path: {{ quote $path }}}
      {{- end }}
    {{- end }}
{{- end }}
{{- range $index, $secret := .Values.secrets }}
- name: amqp-gate-secret-{{ $index }}
  secret: {secretName: {{ quote $secret }}}
{{- end }}
{{- end }}

{{/* The label that the PodMonitor selects. Its key cannot conflict with a service's labels. */}}
{{- define "amqp-gate.podLabels" -}}
amqp-gate: {{ include "amqp-gate.fullname" . | quote }}
{{- end }}

{{/* The seconds that the gate needs between SIGTERM and SIGKILL. */}}
{{- define "amqp-gate.gracePeriod" -}}
{{- $configured := int .Values.terminationGracePeriodSeconds -}}
{{- $grace := get (include "amqp-gate.settings" . | fromYaml) "shutdown_grace" | default "20s" | toString -}}
{{- $unit := get (dict "ms" 0.001 "s" 1 "m" 60 "h" 3600 "d" 86400) (regexFind "[a-z]+$" $grace) -}}
{{- if $unit -}}
  {{- $seconds := mulf (regexFind "^[0-9.]+" $grace) $unit | ceil | int -}}
  {{- if and $configured (le $configured $seconds) -}}
    {{- fail (printf "terminationGracePeriodSeconds must be more than shutdown_grace, which is %s" $grace) -}}
  {{- end -}}
  {{- $configured | default (add $seconds 5) -}}
{{- else -}}
  {{- $configured | default nil | required "shutdown_grace comes from the environment, so set terminationGracePeriodSeconds too" -}}
{{- end -}}
{{- end }}
