"""Cases, their trials and the gate. See docs/evals.md, and begin to read at `evaluation.py`.

Nothing is imported here, because pytest loads the plugin in this package for every project that has goppi installed.
"""
