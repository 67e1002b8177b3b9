"""Online fraud and spam detection with logistic regression."""

from streamlogit.errors import InputError, StreamlogitError
lazy from streamlogit.api import Decision, Detector, Reason

__all__ = ["Decision", "Detector", "InputError", "Reason", "StreamlogitError"]
