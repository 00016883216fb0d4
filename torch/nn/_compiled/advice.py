# The way out, for errors about keys that could not be loaded.
MAKE_CLEAN = "Convert it: torch-passthrough migrate --in-place CHECKPOINT"
MAKE_OLD = "Convert it: torch-passthrough migrate --like OLD --in-place CHECKPOINT"
