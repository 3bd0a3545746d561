apiVersion: 1
providers:
  - name: amqp-gate
    type: file
    options: {path: /etc/grafana/dashboards}
