"""Lets compiled and eager models load each other's checkpoints.

The package has a folder for each of its four ideas:

``names``
    How a key is spelled, as text and by a given model.
``loading``
    How ``load_state_dict`` takes either spelling in one pass.
``proxy``
    How a wrapper stands in for its module, so that its keys are clean.
``lookups``
    How a dict finds a key by its other spelling.

``mode.py`` reads the switch, and ``distributed.py`` serves distributed checkpoints.

``nn.Module`` imports this package, so it must not import ``torch._dynamo``, which
takes over a second.
"""

# Note [Keys of compiled modules]
# torch.compile(module) returns a *wrapper*. As the parent of its module, it puts the
# *segment* "_orig_mod" into names. So a key has two *spellings*: an *old* one with such
# segments, "blocks.0._orig_mod.fc.weight", and a *clean* one, "blocks.0.fc.weight".
# A model's author may also have called a child "_orig_mod". That *own child* keeps
# its name. The *eager twin* is the same model without wrappers.
#
# The tree of modules cannot tell how a model spells its keys, since hooks and
# overrides write and take keys of their own. Nor can a hook be tried again, since it
# may have changed a tensor. So each module loads once, and a hook that looks a key up
# in the other spelling finds it.
