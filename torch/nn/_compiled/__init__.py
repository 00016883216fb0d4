# Note [Keys of compiled modules]
# torch.compile(module) returns a *wrapper*. As the parent of its module, it puts the
# *segment* "_orig_mod" into names. A key has two *spellings*: an *old* one with such
# segments, "blocks.0._orig_mod.fc.weight", and a *clean* one, "blocks.0.fc.weight".
# A model's author may also have called a child "_orig_mod". That *own child* keeps
# its name. The *eager twin* is the same model without wrappers.
#
# The tree of modules cannot tell how a model spells its keys, since hooks and
# overrides write and take keys of their own. Nor can a hook be tried again, since it
# may have changed a tensor. So there are two rules:
#   1. Each module loads once.
#   2. A lookup that fails is tried in the other spelling.
#
# nn.Module imports this package, so it must not import torch._dynamo, which is slow.
