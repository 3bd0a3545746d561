{{- if eq .Values.mode "deployment" }}
{{- $selector := include "amqp-gate.podLabels" . }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "amqp-gate.metadata" (list . "" dict) }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- /* The old pods keep running if a pod with new settings never becomes ready. */}}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: { {{- $selector -}} }
  template:
    metadata:
      labels: {{- merge (fromYaml $selector) .Values.podLabels (include "amqp-gate.labels" . | fromYaml) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "amqp-gate.gracePeriod" . }}
      containers: {{- include "amqp-gate.container" . | nindent 8 }}
      volumes: {{- include "amqp-gate.volumes" . | nindent 8 }}
      {{- with .Values.podSecurityContext }}
      securityContext: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key, $value := pick .Values "imagePullSecrets" "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- if $value }}{{ dict $key $value | toYaml | nindent 6 }}{{ end }}
      {{- end }}
      {{- if not .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { {{- $selector -}} }
      {{- end }}
{{- if .Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "amqp-gate.metadata" (list . "" dict) }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { {{- $selector -}} }
{{- end }}
{{- with include "amqp-gate.edgePort" . }}
---
apiVersion: v1
kind: Service
{{ include "amqp-gate.metadata" (list $ "" dict) }}
spec:
  selector: { {{- $selector -}} }
  ports:
    - {name: amqp, port: {{ . }}, targetPort: gate-amqp}
{{- end }}
{{- end }}
