"""Errors whose message is all that the user needs."""


class CorralError(Exception):
    """A problem that the user can put right. It is shown without a traceback."""


class NotSupportedError(CorralError):
    """Something that ML-Agents offers and this release does not."""

    def __init__(self, subject: str) -> None:
        """Word the message.

        Args:
            subject: What was asked for, as the start of a sentence.
        """
        super().__init__(f"{subject} is not supported yet.")


class ProtocolError(CorralError):
    """A worker or a player sent something that breaks its protocol."""
