"""Functions of `nki.language`. `api.py` offers the published names of every module here."""
