# The gate as a Deployment of its own:
#   kubectl create secret generic gate-login --from-file=password
#   helm install orders helm/amqp-gate -f helm/examples/relay.yaml --set image.repository=...

secrets: [gate-login]

settings:
  broker:
    url: amqp://rabbitmq:5672/
    username: gate
    password_file: secrets/gate-login/password
  routes:
    - name: orders
      queue: orders.inbound
      bind:
        - {exchange: orders.front, routing_key: "#"}
      exchange: orders
      dead_letter: {exchange: orders.dlx, queue: orders.dead, owner: team-orders}

schemas:
  order.created/1.json: |
    {
      "type": "object",
      "required": ["id", "amount"],
      "properties": {"id": {"type": "integer"}, "amount": {"type": "number", "minimum": 0}}
    }
