"""Scripts that a batch's release holds, and that run in the engine's own environment.

They need Python 3.9, and import nothing from inferfleet. passes.py is the program, and loads one
of the others.
"""
