"""Errors whose message is all that the user needs."""


class CorralError(Exception):
    """A problem that the user can put right. It is shown without a traceback."""


class ProtocolError(CorralError):
    """A worker or a player sent something that breaks its protocol."""
