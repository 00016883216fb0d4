"""``torch-passthrough compare``: does a script do the same with the patch?"""
