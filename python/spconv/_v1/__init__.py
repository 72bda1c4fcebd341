"""The API of spconv 1.x, as a thin layer over `spconv.pytorch`. The package `spconv` publishes it.

It differs in three ways: weights are [*kernel, in, out], `.features` can be assigned, and one `indice_dict` is shared
and edited in place, where the first layer to use a key fixes its geometry.
"""
