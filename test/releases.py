"""The released mains. What users stored with them has to open."""

RELEASES = ["159fc69", "f6e017e", "9c16e28", "9ddde06", "bd64cff"]
