"""Putting the patch on a torch: as an overlay, or into the install."""
