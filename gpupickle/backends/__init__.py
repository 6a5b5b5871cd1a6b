"""One module or package for each library, imported when one of its names is first met.

A backend adds rules to `gpupickle.registry`. Importing one does not import its library, since it
also serves programs in which that library is absent.
"""
