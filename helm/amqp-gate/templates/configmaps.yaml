{{- if not .Values.existingSettings }}
---
apiVersion: v1
kind: ConfigMap
{{ include "amqp-gate.metadata" (list . "-settings" dict) }}
data: {{- dict "gate.yaml" (print (include "amqp-gate.settings" .) "\n") | toYaml | nindent 2 }}
{{- end }}
{{- if and (include "amqp-gate.mountsSchemas" .) (not .Values.existingSchemas) }}
---
apiVersion: v1
kind: ConfigMap
{{ include "amqp-gate.metadata" (list . "-schemas" dict) }}
data: {{- include "amqp-gate.schemaData" . | nindent 2 }}
{{- end }}
