"""Models. They know nothing of hosts, files or groups.

A family is one module. `spec.Family` says what it has, and `config.sections.FAMILIES` lists it.
"""
