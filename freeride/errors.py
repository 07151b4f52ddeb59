class FreeRideError(Exception):
    """A mistake that the user can mend. The message is one line, and says how."""


class ProtocolError(FreeRideError):
    """A peer sent something that this version cannot read."""


class NoAgent(FreeRideError):
    """None runs, or it does not answer."""
