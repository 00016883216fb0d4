"""The way out that an error gives, when a checkpoint has to be converted."""

MAKE_CLEAN = "Convert it: torch-passthrough migrate --in-place CHECKPOINT"
MAKE_OLD = "Convert it: torch-passthrough migrate --like OLD --in-place CHECKPOINT"
