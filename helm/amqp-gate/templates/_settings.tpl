{{/* The text of gate.yaml. An existing ConfigMap can be read only when Helm is connected to a cluster. */}}
{{- define "amqp-gate.settings" -}}
{{- if .Values.existingSettings -}}
  {{- lookup "v1" "ConfigMap" .Release.Namespace (tpl .Values.existingSettings .) | dig "data" "gate.yaml" "" -}}
{{- else -}}
  {{- $settings := deepCopy .Values.settings -}}
  {{- if include "amqp-gate.mountsSchemas" . -}}
    {{- $_ := set $settings "registry" (merge ($settings.registry | default dict) (dict "path" "schemas")) -}}
  {{- end -}}
  {{- toYaml $settings -}}
{{- end -}}
{{- end }}

{{/* The settings that a running gate cannot reload: all but routes, retries and edge.guards. */}}
{{- define "amqp-gate.restartSettings" -}}
{{- $settings := omit (include "amqp-gate.settings" . | fromYaml) "routes" "retries" -}}
{{- if kindIs "map" $settings.edge -}}
  {{- $_ := set $settings "edge" (omit $settings.edge "guards") -}}
{{- end -}}
{{- toJson $settings -}}
{{- end }}

{{/* Not empty if the pod has a schema volume. An empty one lets the first schema arrive without a rollout. */}}
{{- define "amqp-gate.mountsSchemas" -}}
{{- $settings := .Values.settings -}}
{{- $readsFiles := and (or $settings.routes ($settings.edge).guards) (not ($settings.registry).url) -}}
{{- if or .Values.schemas .Values.existingSchemas .Values.existingSettings $readsFiles }}true{{ end -}}
{{- end }}

{{/* Empty unless a Deployment has an edge. A sidecar's edge serves only its pod. */}}
{{- define "amqp-gate.edgePort" -}}
{{- $edge := get (include "amqp-gate.settings" . | fromYaml) "edge" -}}
{{- if and (eq .Values.mode "deployment") (kindIs "map" $edge) -}}
  {{- $listen := $edge.listen | default "" -}}
  {{- if not (regexMatch `^(0\.0\.0\.0|\[::\]):[0-9]+$` $listen) -}}
    {{- fail "in a Deployment, settings.edge.listen must be open to other pods, as in 0.0.0.0:5673; or use mode: sidecar" -}}
  {{- end -}}
  {{- regexFind "[0-9]+$" $listen -}}
{{- end -}}
{{- end }}

{{/*
A ConfigMap has no directories, and listing its files in the volume makes each new file a rollout.
  flat      every path is a valid key.
  indexed   <type>/<version>.json files are flattened, and a generated registry.json indexes them.
  listed    the paths must be preserved, so the volume lists them.
*/}}
{{- define "amqp-gate.schemaLayout" -}}
{{- $flat := true -}}
{{- $isDefaultPath := eq (toString ((.Values.settings.registry).path | default "schemas")) "schemas" -}}
{{- $canFlatten := and $isDefaultPath (not (hasKey .Values.schemas "registry.json")) -}}
{{- range $path, $text := .Values.schemas -}}
  {{- $flat = and $flat (eq $path (include "amqp-gate.schemaKey" $path)) -}}
  {{- $isStandardPath := regexMatch `^[-.\w]+(/[vV]?[0-9]+(\.[0-9]+)*)?\.json$` $path -}}
  {{- $canFlatten = and $canFlatten $isStandardPath (not (regexMatch `"\$(ref|dynamicRef|recursiveRef)"\s*:\s*"[^#]|"(asyncapi|openapi)"\s*:` $text)) -}}
{{- end -}}
{{- if $flat }}flat{{ else if $canFlatten }}indexed{{ else }}listed{{ end -}}
{{- end }}

{{- define "amqp-gate.schemaKey" -}}
{{- $sanitized := regexReplaceAll `[^-.\w]` . "_" -}}
{{- eq $sanitized . | ternary . (print (sha256sum . | trunc 8) "-" $sanitized) -}}
{{- end }}
