"""Cases, their trials and the gate. See docs/evals.md.

Nothing is imported here: pytest loads the plugin in this package for every project that has goppi installed.
"""
