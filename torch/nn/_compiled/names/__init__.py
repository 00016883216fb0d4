"""How a key is spelled. See Note [Keys of compiled modules] for the words."""
