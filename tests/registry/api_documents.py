"""AsyncAPI and OpenAPI documents that several test modules share."""

ORDER_YAML = b"""\
type: object
required: [id, amount]
properties:
  id: {type: integer}
  amount: {type: number, minimum: 0}
  country: {enum: [NO, on, 2027-01-06]}
"""
ASYNCAPI_3 = b"""\
asyncapi: 3.0.0
channels:
  created:
    address: order.created.{region}
    messages:
      created: {$ref: "parts/messages.yaml#/created"}
  audit:
    address: "#"
    messages:
      entry: {payload: {required: [actor]}}
  refunds:
    address: refund.v{version}
    messages:
      entry: {payload: {required: [full]}}
      partial:
        payload:
          schemaFormat: application/vnd.oai.openapi;version=3.0.0
          schema:
            required: [part]
            properties:
              part: {type: integer, nullable: true}
              iban: {x-gdpr-sensitive: true}
operations:
  refund:
    channel: {$ref: "#/channels/refunds"}
    traits:
      - bindings: {amqp: {cc: [refund.copy]}}
"""
MESSAGES = b"""\
created:
  traits:
    - name: overridden
      headers:
        required: [tenant]
        additionalProperties: false
        properties:
          tenant: {type: string, pattern: "^[a-z]+$"}
  name: order.created
  headers:
    properties:
      attempt: {type: integer}
  payload: {$ref: order.yaml}
"""
ASYNCAPI_3_FILES = {
    "asyncapi.yaml": ASYNCAPI_3,
    "parts/messages.yaml": MESSAGES,
    "parts/order.yaml": ORDER_YAML,
}
ASYNCAPI_2 = b"""\
asyncapi: 2.6.0
channels:
  order.created.{region}:
    publish:
      message:
        oneOf:
          - $ref: "#/components/messages/created"
          - {messageId: order.imported, payload: {required: [source]}}
  ping:
    subscribe:
      message: {payload: {const: ping}}
components:
  messages:
    created:
      name: overridden
      traits:
        - bindings: {amqp: {messageType: order.created}}
      schemaFormat: application/schema+yaml;version=draft-07
      payload:
        required: [id, amount]
        properties:
          amount: {type: number, minimum: 0}
"""
OPENAPI_3_0 = b"""\
openapi: 3.0.3
components:
  schemas:
    order.created:
      required: [id, amount]
      properties:
        id: {type: integer, format: int64, example: 7}
        amount: {type: number, minimum: 0, exclusiveMinimum: true}
        state: {type: string, enum: [open], nullable: true}
        parent:
          nullable: true
          allOf: [{$ref: "#/components/schemas/order.created"}]
"""
OPENAPI_3_1 = b"""\
openapi: 3.1.0
components:
  schemas:
    number: {type: number}
    order.created:
      required: [id, amount]
      properties:
        id: {type: integer}
        amount: {$ref: "#/components/schemas/number", exclusiveMinimum: 0}
        state: {enum: [open, null]}
        parent:
          anyOf: [{$ref: "#/components/schemas/order.created"}, {type: "null"}]
"""
