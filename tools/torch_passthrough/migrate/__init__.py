"""``torch-passthrough migrate``. Nothing here imports torch or unpickles a file."""
