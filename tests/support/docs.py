"""Find the examples in the manual, so that tests can run them."""

import re
import textwrap

from tests.support.workers import ROOT


def examples(page, section="", language="python"):
    """The code blocks of a page, or of one of its sections, as one program."""
    text = (ROOT / ("" if page == "README" else "docs") / f"{page}.rst").read_text()
    if section:
        rule, text = re.search(rf"\n{section}\n([-~])+\n(.*)", text, re.DOTALL).groups()
        text = re.split(rf"\n.+\n[-{rule}]{{3,}}\n", text)[
            0
        ]  # up to a heading that is not below it
    blocks = re.findall(rf"\.\. code-block:: {language}\n((?:\n|   .*\n)+)", text)
    assert blocks
    return "".join(map(textwrap.dedent, blocks))
