"""Every patch of a library, and every use of a library's private name, each with its reason.

Look here first when a new release of Python or of a dependency breaks something.
"""
