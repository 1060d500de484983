class PlanError(ValueError):
    """No plan can be made. The message has the cause and the cure."""


class NothingFits(PlanError):
    """A stage had to be chosen, and no candidate fits on every rank."""


class Refused(PlanError):
    """A run with these parallel sizes would not start. The message is the one that it would give."""
