"""Where the config sends state, and the calls that hand memory back."""
