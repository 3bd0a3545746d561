{{- $gate := index .Subcharts "amqp-gate" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels: {app: {{ quote .Release.Name }}}
  template:
    metadata:
      labels:
        app: {{ quote .Release.Name }}
        {{- include "amqp-gate.podLabels" $gate | nindent 8 }}
    spec:
      # The gate gets SIGTERM after the service exits, so the period covers both.
      terminationGracePeriodSeconds: {{ add .Values.secondsToStop (include "amqp-gate.gracePeriod" $gate) }}
      initContainers:
        {{- include "amqp-gate.container" $gate | nindent 8 }}
      containers:
        - name: billing
          image: {{ quote .Values.image }}
          env:
            # The service logs in with its own user, as it would at the broker.
            - {name: AMQP_HOST, value: 127.0.0.1}
            - {name: AMQP_PORT, value: "5673"}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        {{- include "amqp-gate.includeWithSchemaFiles" (list "amqp-gate.volumes" $gate .Files) | nindent 8 }}
