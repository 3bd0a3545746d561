# yaml-language-server: $schema=settings.schema.json
#
# Example settings. docs/reference/settings.md lists every setting.
# ${NAME} and ${NAME:-default} expand environment variables. Paths are relative to this file.

broker:
  url: ${AMQP_URL:-amqp://guest:guest@localhost:5672/}

registry:
  path: schemas                  # <type>.json, or <type>/<version>.json

routes:
  # producers → orders.front → orders.inbound → the gate → orders → consumers
  - name: orders
    queue: orders.inbound
    bind:
      - {exchange: orders.front, routing_key: "#"}
    exchange: orders             # the target exchange, which receives only valid messages
    type: property:type          # the location of the message type
    dead_letter:                 # stores invalid messages for `amqp-gate dlq`
      exchange: orders.dlx
      queue: orders.dead
      owner: team-orders

# Optional. Clients connect here instead of to the broker, and the gate nacks invalid publishes.
edge:
  listen: ${EDGE_LISTEN:-127.0.0.1:5673}
  guards:
    - name: orders-out
      exchange: orders
      return_reason: true        # send the publisher a basic.return with the reason
      dead_letter: {exchange: orders.dlx, queue: orders.dead, owner: team-orders}
