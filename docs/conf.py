import gpupickle

project = "gpupickle"
author = "The gpupickle developers"
release = gpupickle.__version__
extensions = ["sphinx.ext.autodoc"]
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_mock_imports = ["dask", "distributed"]
default_role = "code"
html_show_copyright = False
