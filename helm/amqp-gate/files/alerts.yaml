# Prometheus can load this file directly. The chart replaces the owner "platform" and the runbook
# URL with prometheusRule values. Queue depths use `max` because every replica reports them.
groups:
  - name: amqp-gate
    rules:
      - alert: AmqpGateDown
        expr: up{job="amqp-gate"} == 0
        for: 5m
        labels: {severity: warning, owner: platform}
        annotations:
          summary: The gate at {{ $labels.instance }} cannot be scraped.
          runbook_url: docs/alerts.md#amqpgatedown

      - alert: AmqpGateRouteUnserved
        expr: |
          max by (namespace, route) (max_over_time(amqp_gate_route_paused[1h]))
          unless
          max by (namespace, route) (amqp_gate_route_paused)
        for: 3m
        labels: {severity: critical, owner: platform}
        annotations:
          summary: No gate is serving {{ $labels.route }}.
          runbook_url: docs/alerts.md#amqpgaterouteunserved

      # The average also detects a route that resumes briefly after each probe.
      - alert: AmqpGateRoutePaused
        expr: max by (namespace, route, cause) (avg_over_time(amqp_gate_route_paused[3m])) > 0.5
        for: 2m
        labels: {severity: critical, owner: platform}
        annotations:
          summary: "{{ $labels.route }} is paused: {{ $labels.cause }}."
          runbook_url: docs/alerts.md#amqpgateroutepaused

      - alert: AmqpGateGuardPaused
        expr: max by (namespace, route) (avg_over_time(amqp_gate_edge_paused[3m])) > 0.5
        for: 2m
        labels: {severity: critical, owner: platform}
        annotations:
          summary: The guard {{ $labels.route }} cannot write to its dead-letter queue.
          runbook_url: docs/alerts.md#amqpgateguardpaused

      - alert: AmqpGateEdgeDisconnects
        expr: |
          sum by (namespace, cause) (
            rate(amqp_gate_edge_connections_closed_total{cause=~"unreachable|limit|internal"}[3m])
          ) > 0
        for: 5m
        labels: {severity: critical, owner: platform}
        annotations:
          summary: "Edge clients are repeatedly disconnected: {{ $labels.cause }}."
          runbook_url: docs/alerts.md#amqpgateedgedisconnects

      - alert: AmqpGateQueueLost
        expr: sum by (namespace, queue) (increase(amqp_gate_queue_lost_total[1h])) > 0
        for: 1m
        labels: {severity: critical, owner: platform}
        annotations:
          summary: "{{ $labels.queue }} disappeared while it held messages."
          runbook_url: docs/alerts.md#amqpgatequeuelost

      - alert: AmqpGateUnsafePolicy
        expr: max by (namespace, queue, key) (amqp_gate_unsafe_policy) > 0
        for: 1m
        labels: {severity: critical, owner: platform}
        annotations:
          summary: "A policy's {{ $labels.key }} can lose messages from {{ $labels.queue }}."
          runbook_url: docs/alerts.md#amqpgateunsafepolicy

      - alert: AmqpGateBypassed
        expr: max by (namespace, route) (amqp_gate_bypass_bindings) > 0
        for: 1m
        labels: {severity: warning, owner: platform}
        annotations:
          summary: "A consumer receives messages that bypass route {{ $labels.route }}."
          runbook_url: docs/alerts.md#amqpgatebypassed

      - alert: AmqpGatePoliciesUnchecked
        expr: amqp_gate_policy_check_healthy == 0
        for: 15m
        labels: {severity: warning, owner: platform}
        annotations:
          summary: The gate at {{ $labels.instance }} cannot read the broker's policies.
          runbook_url: docs/alerts.md#amqpgatepoliciesunchecked

      - alert: AmqpGateFallingBehind
        expr: |
          max by (namespace, route) (amqp_gate_backlog_messages) > 1000
          and
          max by (namespace, route) (deriv(amqp_gate_backlog_messages[5m])) >= 0
        for: 10m
        labels: {severity: warning, owner: platform}
        annotations:
          summary: "The backlog of {{ $labels.route }} is {{ $value | humanize }} messages and is not shrinking."
          runbook_url: docs/alerts.md#amqpgatefallingbehind

      - alert: AmqpGateSlow
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, route, le) (rate(amqp_gate_relay_duration_seconds_bucket[5m]))
          ) > 1
        for: 15m
        labels: {severity: warning, owner: platform}
        annotations:
          summary: The p99 latency of {{ $labels.route }} is {{ $value | humanizeDuration }}.
          runbook_url: docs/alerts.md#amqpgateslow

      # `for` is longer than the window, so that one invalid message at low traffic does not fire it.
      - alert: AmqpGateManyInvalid
        expr: |
          sum by (namespace, route, type) (rate(amqp_gate_rejects_total[5m]))
          /
          sum by (namespace, route, type) (rate(amqp_gate_messages_total[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning, owner: platform}
        annotations:
          # The producer is not a label of the alert, because a change would restart `for`.
          summary: >-
            {{ $value | humanizePercentage }} of {{ $labels.type }} on {{ $labels.route }} is invalid.
            {{- with printf `topk(1, sum by (producer) (rate(amqp_gate_violations_total{namespace=%q, route=%q, type=%q}[5m])) > 0)`
            $labels.namespace $labels.route $labels.type | query }}
            Top producer: {{ . | first | label "producer" }}.{{ end }}
          runbook_url: docs/alerts.md#amqpgatemanyinvalid

      - alert: AmqpGateDeadLettersWaiting
        expr: max by (namespace, queue, owner) (amqp_gate_review_queue_messages) > 0
        for: 15m
        labels: {severity: warning, owner: '{{ or $labels.owner "platform" }}'}
        annotations:
          summary: "Dead letters in {{ $labels.queue }}: {{ $value | humanize }}."
          runbook_url: docs/alerts.md#amqpgatedeadletterswaiting

      # Before its first request, a remote registry reports 0 for both metrics.
      - alert: AmqpGateSchemasStale
        expr: amqp_gate_registry_healthy == 0 and amqp_gate_registry_errors_total > 0
        for: 10m
        labels: {severity: warning, owner: platform}
        annotations:
          summary: The gate at {{ $labels.instance }} cannot refresh its schemas.
          runbook_url: docs/alerts.md#amqpgateschemasstale

      - alert: AmqpGateSettingsStale
        expr: amqp_gate_settings_healthy == 0
        for: 10m
        labels: {severity: warning, owner: platform}
        annotations:
          summary: The gate at {{ $labels.instance }} does not use its current settings file.
          runbook_url: docs/alerts.md#amqpgatesettingsstale

      - alert: AmqpGateRpcTimeouts
        expr: |
          sum by (namespace, route) (rate(amqp_gate_rpc_timeouts_total[5m]))
          /
          sum by (namespace, route) (rate(amqp_gate_rpc_requests_total[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning, owner: platform}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests on {{ $labels.route }} time out."
          runbook_url: docs/alerts.md#amqpgaterpctimeouts

      - alert: AmqpGateRpcInvalidReplies
        expr: |
          sum by (namespace, route) (rate(amqp_gate_rpc_replies_total{outcome="invalid"}[5m]))
          /
          sum by (namespace, route) (rate(amqp_gate_rpc_replies_total[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning, owner: platform}
        annotations:
          summary: "{{ $value | humanizePercentage }} of replies on {{ $labels.route }} are invalid."
          runbook_url: docs/alerts.md#amqpgaterpcinvalidreplies
