"""Errors that are shown to the user as a message, without a traceback."""


class CorralError(Exception):
    """A problem that the user can fix. The message must say what is wrong and where."""


class ProtocolError(CorralError):
    """A worker or a player sent a message that violates its protocol."""
