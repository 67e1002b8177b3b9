"""Errors that reach the user as one line. The class says whose fault it is."""


class StreamlogitError(Exception):
    """The work could not be done: a broker is away, a disk is full, stored state is damaged."""

    exit_status = 1


class InputError(StreamlogitError, ValueError):
    """What the user gave is wrong: the usage, the config or an input file."""

    exit_status = 2
