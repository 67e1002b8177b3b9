"""The parts of a mail that are learned from, each kept apart."""

MAIL_PARTS = ("subject", "sender", "headers", "body", "links", "attachments")
# Text columns that follow the parts in an event batch. They are not features.
MAIL_KEYS = ("sender_address", "recipient")
