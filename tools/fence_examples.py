"""A Griffe extension that renders the doctest examples of the API reference as code blocks."""

import re

import griffe

# From a ">>>" prompt to the next blank line.
DOCTEST_PATTERN = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = DOCTEST_PATTERN.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
