class OffloadCalls:
    pass
