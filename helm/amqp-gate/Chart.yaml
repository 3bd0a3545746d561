apiVersion: v2
name: amqp-gate
description: Validates RabbitMQ messages against JSON Schemas, as a Deployment or as a sidecar
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [rabbitmq, amqp, json-schema, sidecar]
