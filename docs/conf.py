"""Sphinx's settings, for `make docs`. The source folder is the checkout, so that links work on disk too."""

from importlib.metadata import version as installed

project, release = "busylog", installed("busylog")
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "docs/dev/*.md"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", f"busylog {release}"
default_role, smartquotes = "literal", False
myst_heading_anchors = 3

autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_custom_sections = [("Read back", "params_style"), ("Attributes", "params_style")]
