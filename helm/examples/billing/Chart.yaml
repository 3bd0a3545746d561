apiVersion: v2
name: billing
description: An example of a service's own chart, with amqp-gate as a sidecar
version: 0.1.0
kubeVersion: ">=1.29.0-0"   # native sidecars
dependencies:
  - name: amqp-gate
    version: 0.1.0
    repository: file://../../amqp-gate
