"""RMSProp as an optax optimizer, its state, and the records in which that state is stored.

formula.py has the arithmetic for one array, and transform.py applies it to pytrees. record.py has
the stored format, with encoding.py for its arrays, and structure.py and manifest.py for its trees.
"""
