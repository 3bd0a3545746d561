{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "amqp-gate.metadata" (list . "" .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels: { {{- include "amqp-gate.podLabels" . -}} }
  podMetricsEndpoints:
    - port: gate-http
      interval: {{ .Values.podMonitor.interval }}
      {{- /* The rules and the dashboard find a gate's `up` and process metrics by this job. */}}
      relabelings:
        - {action: replace, targetLabel: job, replacement: amqp-gate}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
{{- $values := .Values.prometheusRule }}
{{- $rules := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- range $rules.groups }}
  {{- range .rules }}
    {{- $_ := set .labels "owner" (.labels.owner | replace "platform" $values.owner) }}
    {{- $_ := set .annotations "runbook_url" (.annotations.runbook_url | replace "docs/alerts.md" $values.runbook) }}
  {{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "amqp-gate.metadata" (list . "" $values.labels) }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "amqp-gate.metadata" (list . "-dashboard" .Values.dashboard.labels) }}
  {{- with .Values.dashboard.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  amqp-gate.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
