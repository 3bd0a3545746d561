"""The gate without validation, which measures the cost of its data path alone."""

from proxy.cli.main import main
from proxy.schemas.result import UNVALIDATED_RESULT
from proxy.validation.validator import MessageValidator

MessageValidator.validate_message = lambda self, message, properties: UNVALIDATED_RESULT
main()
