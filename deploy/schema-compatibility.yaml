# A GitHub Actions workflow. Copy it to .github/workflows/ in the repository of your schemas, and
# set the repository variable AMQP_GATE_SOURCE to what pip installs, such as a git+https URL.
name: Schema compatibility
on: pull_request
permissions:
  contents: read
jobs:
  compat:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          # HEAD is the merge result of the pull request, and HEAD^1 is the base branch.
          fetch-depth: 2
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: pip install "$AMQP_GATE_SOURCE"
        env:
          AMQP_GATE_SOURCE: ${{ vars.AMQP_GATE_SOURCE }}
      - run: touch accepted-breaks.txt
      - run: amqp-gate compat --against HEAD^1 schemas --accept accepted-breaks.txt --format github
      - if: ${{ !cancelled() }}
        run: >-
          amqp-gate compat --against HEAD^1 schemas --accept accepted-breaks.txt --format markdown
          >> "$GITHUB_STEP_SUMMARY"
