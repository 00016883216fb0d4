"""With clean keys, a wrapper stands in for its module.

Code joins the keys of ``state_dict()`` with the names from ``named_parameters()``,
``named_modules()`` and ``_modules``, so clean keys are safe only if all of these agree.
The wrapper therefore takes its module's place in the tree, and adds no level.
"""
