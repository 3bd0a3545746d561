- id: amqp-gate-compat
  name: Check schema compatibility
  description: Fails if a schema change breaks producers or consumers of the last commit.
  entry: amqp-gate compat --against HEAD
  args: [schemas]
  language: python
  language_version: python3.15
  pass_filenames: false
  # A `files` filter would skip a commit that only deletes a schema.
  always_run: true
