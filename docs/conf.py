"""How Sphinx builds the manual as a site. `make docs` runs it on the whole repository, into which the pages link."""

import re

from sphinx.application import Sphinx

project = html_title = "Workhorse"
root_doc = "docs/index"
include_patterns = ["docs/**.md", "README.md", "CHANGELOG.md", "examples/*/README.md"]
extensions = ["myst_parser"]
myst_heading_anchors = 6
suppress_warnings = ["misc.highlighting_failure"]  # Pygments does not know every language, such as crontabs.
html_theme = "furo"
html_show_copyright = html_copy_source = False


def add_menu(app: Sphinx, page: str, source: list[str]) -> None:
    """Makes the site's menu of the links in the index pages, so that the Markdown needs no markup of Sphinx's.

    A page of docs/ that no index links to fails the build.
    """
    if not page.startswith("docs/"):
        source[0] = "---\norphan: true\n---\n" + source[0]
    if not page.endswith("/index"):
        return
    listed: set[str] = set()
    for section in source[0].split("\n## "):
        links = dict.fromkeys(re.findall(r"\]\(((?:\w[\w-]*/)*[\w-]+)\.md\)", section))
        # The pages beside a lower index are in that one's menu.
        pages = [link for link in links if link not in listed and (link.count("/") < 2 or link.endswith("/index"))]
        caption = "" if section.startswith(("#", "[", "<")) else f":caption: {section.splitlines()[0]}\n"
        source[0] += "\n```{toctree}\n:hidden:\n" + caption + "\n" + "\n".join(pages) + "\n```\n"
        listed.update(pages)


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_menu)
