"""The way out that an error gives, when a checkpoint has to be converted."""

MAKE_CLEAN = 'Convert it: remove "_orig_mod" from its keys.'
MAKE_OLD = "Convert it: spell its keys as the model's state_dict() does."
