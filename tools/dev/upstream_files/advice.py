# The way out, for errors about keys that could not be loaded.
MAKE_CLEAN = 'Convert it: remove "_orig_mod" from its keys.'
MAKE_OLD = "Convert it: spell its keys as the model's state_dict() does."
