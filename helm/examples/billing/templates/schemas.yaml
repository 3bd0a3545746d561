{{- $gate := index .Subcharts "amqp-gate" -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-schemas
data: {{- include "amqp-gate.includeWithSchemaFiles" (list "amqp-gate.schemaData" $gate .Files) | nindent 2 }}
