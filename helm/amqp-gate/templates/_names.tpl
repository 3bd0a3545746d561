{{- define "amqp-gate.fullname" -}}
{{- $name := contains "amqp-gate" .Release.Name | ternary .Release.Name (print .Release.Name "-amqp-gate") -}}
{{- .Values.fullnameOverride | default $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "amqp-gate.labels" -}}
app.kubernetes.io/name: amqp-gate
app.kubernetes.io/instance: {{ quote .Release.Name }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Arguments, as a list: the chart's scope, a name suffix and additional labels. */}}
{{- define "amqp-gate.metadata" -}}
{{- $chart := first . -}}
metadata:
  name: {{ include "amqp-gate.fullname" $chart }}{{ index . 1 }}
  namespace: {{ quote $chart.Release.Namespace }}
  labels: {{- merge (deepCopy (last .)) (include "amqp-gate.labels" $chart | fromYaml) | toYaml | nindent 4 }}
{{- end }}
