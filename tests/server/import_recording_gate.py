"""Runs the amqp-gate command, and appends the name of each module it imports to imports.txt."""

import sys

from proxy.cli.main import main


class ImportRecorder:
    def find_spec(self, name, _path, _target=None):
        with open("imports.txt", "a") as file:
            file.write(f"{name}\n")


if __name__ == "__main__":
    sys.meta_path.insert(0, ImportRecorder())
    main()
