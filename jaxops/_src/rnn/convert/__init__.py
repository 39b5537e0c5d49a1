"""Recurrent weights from and to other frameworks, none of which is imported."""
