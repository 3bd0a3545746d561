"""Runs the amqp-gate command with one method that raises while a trigger file exists.

FAULT_TARGET names the method as `module:Class.method`. The trigger file is `fault` in the working
directory, and the first call that finds it deletes it unless it contains `repeat`.
"""

import os
import pkgutil
from pathlib import Path

from proxy.cli.main import main


def inject_fault(target):
    class_name, _, method_name = target.rpartition(".")
    owner, trigger_file = pkgutil.resolve_name(class_name), Path("fault")
    original_method = getattr(owner, method_name)

    def call_or_raise(*arguments, **options):
        try:
            if trigger_file.read_text() != "repeat":
                trigger_file.unlink()
        except FileNotFoundError:
            return original_method(*arguments, **options)
        raise ZeroDivisionError

    setattr(owner, method_name, call_or_raise)


if __name__ == "__main__":
    inject_fault(os.environ["FAULT_TARGET"])
    main()
