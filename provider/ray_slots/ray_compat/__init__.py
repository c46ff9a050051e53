"""Everything that relies on Ray's internals. `adaptations` lists what can be switched off.

Hosts import these files too, so Ray is imported only inside the functions.
"""
