class PlanError(ValueError):
    """No plan can be made. The message has the cause and the cure."""
