"""Find the examples in the manual, so that tests can run them."""

import re
import textwrap

from tests.support.workers import ROOT


def examples(page, section="", language="python"):
    """The code blocks of a page, or of one of its sections, as one program."""
    text = (ROOT / ("" if page == "README" else "docs") / f"{page}.rst").read_text()
    if section:
        text = re.split(r"\n.+\n-{3,}\n", text.partition(f"\n{section}\n-")[2])[0]
    blocks = re.findall(rf"\.\. code-block:: {language}\n((?:\n|   .*\n)+)", text)
    assert blocks
    return "".join(map(textwrap.dedent, blocks))
