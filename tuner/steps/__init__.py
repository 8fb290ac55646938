"""The twin that a search fits as it goes: the engine's steps, as its trials show them."""
