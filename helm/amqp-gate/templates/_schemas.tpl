{{/* The data of a ConfigMap that holds .Values.schemas. */}}
{{- define "amqp-gate.schemaData" -}}
{{- $data := dict -}}
{{- $index := list -}}
{{- range $path, $text := .Values.schemas -}}
  {{- $key := include "amqp-gate.schemaKey" $path -}}
  {{- $parts := trimSuffix ".json" $path | split "/" -}}
  {{- $index = append $index (dict "urn" $parts._0 "version" ($parts._1 | default "") "schema" $key) -}}
  {{- $_ := set $data $key $text -}}
{{- end -}}
{{- if eq (include "amqp-gate.schemaLayout" .) "indexed" -}}
  {{- $_ := set $data "registry.json" (dict "schemas" $index | toJson) -}}
{{- end -}}
{{- range $key, $text := $data }}
{{ quote $key }}: {{ quote $text }}
{{- end }}
{{- end }}

{{/*
For a parent chart with its own schemas/ directory: includes a template as if .Values.schemas held
those files. Arguments, as a list: the template's name, this chart's scope and the parent's .Files.
*/}}
{{- define "amqp-gate.includeWithSchemaFiles" -}}
{{- $chart := index . 1 -}}
{{- $schemas := dict -}}
{{- range $path, $content := (last .).Glob "schemas/**" -}}
  {{- $_ := set $schemas (trimPrefix "schemas/" $path) (toString $content) -}}
{{- end -}}
{{- $values := set (omit $chart.Values "schemas") "schemas" $schemas -}}
{{- include (first .) (set (omit $chart "Values") "Values" $values) -}}
{{- end }}
