"""Sites, windows, the entries of `indice_dict` and the rules of `indice_key`. Imports nothing above it."""
