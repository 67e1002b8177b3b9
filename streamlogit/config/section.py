import msgspec


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the config file. `__post_init__` rejects invalid values with `require`."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)
