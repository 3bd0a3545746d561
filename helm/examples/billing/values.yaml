image: billing:1.0.0
secondsToStop: 30

amqp-gate:
  mode: sidecar
  secrets: [gate-login]
  existingSchemas: "{{ .Release.Name }}-schemas"
  settings:
    broker:
      url: amqp://rabbitmq:5672/
      username: gate
      password_file: secrets/gate-login/password
    edge:
      listen: 127.0.0.1:5673
      guards:
        - name: billing-in
          queue: billing.work
          dead_letter: {exchange: billing.dlx, queue: billing.dead, owner: team-billing}
