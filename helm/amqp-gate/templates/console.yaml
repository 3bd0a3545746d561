{{- if .Values.console.enabled }}
{{- $console := .Values.console }}
{{- $name := printf "%s-console" (include "amqp-gate.fullname" . | trunc 55 | trimSuffix "-") }}
{{- $metadata := include "amqp-gate.metadata" (list . "" dict) | fromYaml }}
{{- $_ := set $metadata.metadata "name" $name }}
{{- /* Not amqp-gate.podLabels: the gate's Service, PodMonitor and budget select those. */}}
{{- $selector := dict "amqp-gate-console" $name }}
{{- $prefix := trimSuffix "/" $console.pathPrefix }}
{{- $hosts := list $name (print $name "." .Release.Namespace) (print $name "." .Release.Namespace ".svc") }}
{{- if $console.ingress.enabled }}
  {{- $hosts = append $hosts (required "console.ingress needs a host" ($console.ingress.host | default nil)) }}
{{- end }}
{{- $args := list "console" "-c" "/etc/amqp-gate/gate.yaml" (printf "--listen=%s:9674" .Values.http.host) }}
{{- range concat $hosts $console.allowedHosts }}{{ $args = append $args (print "--allow-host=" .) }}{{ end }}
{{- range $console.trustedProxies }}{{ $args = append $args (print "--trusted-proxy=" .) }}{{ end }}
{{- with $prefix }}{{ $args = append $args (print "--path-prefix=" .) }}{{ end }}
{{- $args = append $args (print "--session-timeout=" $console.sessionTimeout) }}
{{- /* The gate's container has the image, environment, mounts and security context. */}}
{{- $container := omit (include "amqp-gate.container" . | fromYamlArray | first) "restartPolicy" "readinessProbe" }}
{{- $probe := dict "path" (print $prefix "/healthz") "port" "http" }}
{{- $_ = set $container.startupProbe "httpGet" $probe }}
{{- $_ = set $container.livenessProbe "httpGet" $probe }}
{{- $_ = set $container "name" "console" }}
{{- $_ = set $container "args" $args }}
{{- $_ = set $container "ports" (list (dict "name" "http" "containerPort" 9674)) }}
{{- $_ = set $container "resources" $console.resources }}
{{- $_ = set $container "volumeMounts" (append $container.volumeMounts (dict "name" "snapshots" "mountPath" "/tmp")) }}
{{- /* A cache volume that the gate's pods claim may not be mountable here too. */}}
{{- $scope := merge (dict "Values" (set (deepCopy .Values) "cacheVolume" dict)) (omit . "Values") }}
---
apiVersion: apps/v1
kind: Deployment
{{ toYaml $metadata }}
spec:
  {{- /* Sessions and previews are in memory, so one pod must serve every request. */}}
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{- merge (deepCopy $selector) .Values.podLabels $metadata.metadata.labels | toYaml | nindent 8 }}
      {{- /* The console reads its settings only at startup. */}}
      annotations: {{- merge (dict "checksum/settings" (include "amqp-gate.settings" . | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "amqp-gate.gracePeriod" . }}
      containers: {{- list $container | toYaml | nindent 8 }}
      volumes: {{- include "amqp-gate.volumes" $scope | nindent 8 }}
        - {name: snapshots, emptyDir: {}}
      {{- with .Values.podSecurityContext }}
      securityContext: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key, $value := pick .Values "imagePullSecrets" "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}{{ dict $key $value | toYaml | nindent 6 }}{{ end }}
      {{- end }}
---
apiVersion: v1
kind: Service
{{ toYaml $metadata }}
spec:
  selector: {{ toJson $selector }}
  ports:
    - {name: http, port: 9674, targetPort: http}
{{- if $console.ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ toYaml $metadata }}
  {{- with $console.ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $console.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote $console.ingress.host }}]
      {{- with $console.ingress.tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote $console.ingress.host }}
      http:
        paths:
          - path: {{ $prefix | default "/" | quote }}
            pathType: Prefix
            backend:
              service: {name: {{ quote $name }}, port: {name: http}}
{{- end }}
{{- end }}
