# deployment: the gate runs in its own pods.
# sidecar: your chart depends on this one, and puts the container into its own pod.
mode: deployment

fullnameOverride: ""

image:
  repository: amqp-gate
  tag: ""                   # by default, the chart's appVersion
  digest: ""                # sha256:..., overrides the tag
  pullPolicy: IfNotPresent

# The content of gate.yaml, see docs/reference/settings.md. Changes to routes, retries and
# edge.guards are reloaded. Any other change triggers a rollout.
settings: {}
# Or the name of a ConfigMap with the key gate.yaml.
existingSettings: ""

# The schema directory, as a map from file path to content. Changes are reloaded without a restart.
schemas: {}
# Or the name of a ConfigMap that contains the schema files.
existingSchemas: ""
# The volume source for the cache of settings.registry.url, such as
# {persistentVolumeClaim: {claimName: NAME}}. The default is an emptyDir.
cacheVolume: {}

# Names of Secrets. The settings name their keys as secrets/NAME/KEY, in password_file,
# token_file, ca_file, cert_file and key_file. Rotated Secrets take effect without a restart.
secrets: []
# Variables for ${NAME} in the settings, in the syntax of a container spec.
env: []
envFrom: []

# /metrics and the probes. In an IPv6 cluster the host is "[::]".
http:
  host: 0.0.0.0
  port: 9673

# See "Sizing" in docs/performance.md. A CPU limit would only add latency.
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}

securityContext:
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}

# 0 means settings.shutdown_grace plus 5 seconds, which is 25 by default.
terminationGracePeriodSeconds: 0

# From here to `autoscaling`, for mode: deployment only.
replicas: 2
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
imagePullSecrets: []
serviceAccountName: ""
priorityClassName: ""
podLabels: {}
podAnnotations: {}
podSecurityContext: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []   # by default, spread over nodes where that is possible

# Needs KEDA. Scales on inbound queue depth, which helps only while the gate is CPU-bound.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 6
  backlogPerReplica: 5000
  queues: []                # by default, the inbound queue of each route without ordered or ordering_key
  urlSecret:                # contains the AMQP URL for KEDA, with credentials
    name: ""
    key: url

# The web console, in one pod with the gate's settings. See docs/how-to/use-the-console.md.
console:
  enabled: false
  pathPrefix: ""
  allowedHosts: []          # besides localhost, the Service's short names and ingress.host
  trustedProxies: []        # the ingress controller's CIDRs, so that logins are limited per client
  sessionTimeout: 30m
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 512Mi}
  ingress:
    enabled: false
    host: ""
    className: ""
    tlsSecret: ""           # by default, the ingress controller's certificate
    annotations: {}

# podMonitor and prometheusRule need the Prometheus Operator. Set `labels` to match its selectors.
# Enable podMonitor in every release.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
# The rules and the dashboard cover every gate, so enable them in one release only.
prometheusRule:
  enabled: false
  labels: {}
  owner: platform           # the owner label, unless a dead-letter queue has its own
  runbook: docs/alerts.md   # the URL of your copy of that page
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}
