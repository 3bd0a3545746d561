{{- if and .Values.autoscaling.enabled (eq .Values.mode "deployment") }}
{{- $scaling := .Values.autoscaling }}
{{- $name := include "amqp-gate.fullname" . }}
{{- $queues := $scaling.queues }}
{{- if not $queues }}
  {{- range (include "amqp-gate.settings" . | fromYaml).routes }}
    {{- /* An ordered route has one active consumer, however many replicas there are. */}}
    {{- if not (or .ordered .ordering_key) }}{{ $queues = append $queues .queue }}{{ end }}
  {{- end }}
{{- end }}
{{- if or (not $queues) (contains "${" (toJson $queues)) }}
  {{- fail "set autoscaling.queues: the settings have no literal queue name of a route that can scale" }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
{{ include "amqp-gate.metadata" (list . "" dict) }}
spec:
  secretTargetRef:
    - parameter: host
      name: {{ required "autoscaling.urlSecret.name must name a Secret with an AMQP URL for KEDA" $scaling.urlSecret.name | quote }}
      key: {{ quote $scaling.urlSecret.key }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{- $object := include "amqp-gate.metadata" (list . "" dict) | fromYaml }}
{{- /* KEDA prefixes the name with keda-hpa-, and refuses a result over 63 characters. */}}
{{- if gt (len $name) 54 }}
  {{- $_ := set $object.metadata "name" (printf "%s-%s" (trunc 45 $name | trimAll "-.") (sha256sum $name | trunc 8)) }}
{{- end }}
{{ toYaml $object }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  triggers:
    {{- range $queues }}
    - type: rabbitmq
      authenticationRef: {name: {{ $name }}}
      metadata:
        protocol: amqp
        queueName: {{ quote . }}
        mode: QueueLength
        value: {{ int $scaling.backlogPerReplica | quote }}
    {{- end }}
{{- end }}
