{{- /* Errors that values.schema.json cannot detect or explain. Renders nothing. */ -}}
{{- $settings := .Values.settings -}}
{{- $broker := $settings.broker | default dict -}}
{{- $registry := $settings.registry | default dict -}}
{{- $hasSchemas := or .Values.schemas .Values.existingSchemas -}}

{{- if and $settings .Values.existingSettings -}}
  {{- fail "set either settings or existingSettings, not both" -}}
{{- end -}}
{{- if and .Values.schemas .Values.existingSchemas -}}
  {{- fail "set either schemas or existingSchemas, not both" -}}
{{- end -}}
{{- if not .Values.existingSettings -}}
  {{- if not (and $broker (or $settings.routes $settings.retries (hasKey $settings "edge"))) -}}
    {{- fail "settings needs broker.url, and routes, retries or an edge; see helm/examples/relay.yaml" -}}
  {{- end -}}
  {{- if and $registry.url $hasSchemas -}}
    {{- fail "settings.registry.url is set, so the schemas would not be used" -}}
  {{- end -}}
  {{- $sources := concat ($settings.routes | default list) (($settings.edge).guards | default list) -}}
  {{- $needsSchemas := and $registry (not $sources) -}}
  {{- range $sources -}}
    {{- /* The gate checks a mode that comes from the environment. */ -}}
    {{- $modes := append (values (.type_modes | default dict)) (.mode | default "enforce") -}}
    {{- $needsSchemas = or $needsSchemas (has "enforce" $modes) -}}
  {{- end -}}
  {{- if and $needsSchemas (not $registry.url) (not $hasSchemas) -}}
    {{- fail "there are no schemas: set schemas, existingSchemas or settings.registry.url, or use mode: observe" -}}
  {{- end -}}
  {{- range $path := kindIs "slice" $registry.path | ternary $registry.path (compact (list $registry.path)) -}}
    {{- if not (regexMatch `^(\./|/etc/amqp-gate/)?schemas(/|$)` $path) -}}
      {{- fail "settings.registry.path must be in schemas/, where the chart mounts them, or unset" -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if ($settings.http).listen -}}
  {{- fail "set http.host and http.port instead of settings.http.listen, so that the probes use the same port" -}}
{{- end -}}

{{- range $name, $section := dict "broker" $broker "registry" $registry -}}
  {{- $inUrl := regexMatch `"[A-Za-z]+://[^/@:"]*:([^$/@"]|\$[^{])[^/"]*@` (toJson $section.url) -}}
  {{- $isLiteral := regexMatch `^([^$]|\$[^{])` ($section.password | default $section.token | default "") -}}
  {{- if or $inUrl $isLiteral -}}
    {{- fail (printf "settings.%s holds a password or token, which a ConfigMap would expose; list a Secret under secrets, and name it in password_file or token_file" $name) -}}
  {{- end -}}
  {{- range $key, $file := merge (dict) $section ($section.tls | default dict) -}}
    {{- $secret := regexFind `^secrets/[^/$]+/` (toString $file) | trimPrefix "secrets/" | trimSuffix "/" -}}
    {{- if and (hasSuffix "_file" $key) $secret (not (has $secret $.Values.secrets)) -}}
      {{- fail (printf "settings.%s: %s is in the Secret %s, which is not listed under secrets" $name $key $secret) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- /* A running gate would keep its last valid schemas, and the next pod would not start. */ -}}
{{- range $path, $text := .Values.schemas -}}
  {{- $text = trimPrefix "\ufeff" $text -}}
  {{- if regexMatch `(?i)\.(json|avsc)$` $path -}}
    {{- with (printf `{"schema": %s}` $text | fromJson).Error -}}
      {{- fail (printf "schemas: %s is not JSON: %s" $path .) -}}
    {{- end -}}
  {{- else if regexMatch `(?i)\.ya?ml$` $path -}}
    {{- $error := toString (fromYaml $text).Error -}}
    {{- if hasPrefix "error converting YAML" $error -}}
      {{- fail (printf "schemas: %s is not YAML: %s" $path $error) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- with .Values.autoscaling -}}
  {{- if and .enabled (eq $.Values.mode "sidecar") -}}
    {{- fail "autoscaling needs mode: deployment; a sidecar scales with its service" -}}
  {{- end -}}
  {{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) -}}
    {{- fail "autoscaling.minReplicas is more than autoscaling.maxReplicas" -}}
  {{- end -}}
{{- end -}}
