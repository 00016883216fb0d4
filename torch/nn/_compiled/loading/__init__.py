"""How ``load_state_dict`` takes either spelling, in one pass over the model.

It asks a ``Loader`` what to call for each module, and the mode selects the loader.
"""
