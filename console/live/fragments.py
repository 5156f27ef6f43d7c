"""A live page as named, nestable HTML fragments, so that a WebSocket sends only those that have changed.

Templates mark them with `{% fragment %}`. An unchanged fragment stays in the DOM, so it keeps its focus, its text
selection and any click in progress.
"""

import re

from django.utils.safestring import SafeString, mark_safe

_PLACEHOLDER_PATTERN = re.compile(r"<!--fragment ([\w-]+)-->")  # escaped text cannot match


def make_placeholder(name: str) -> SafeString:
    """Return the marker that stands for the fragment `name` in its parent's HTML."""
    return mark_safe(f"<!--fragment {name}-->")


class Fragments:
    def __init__(self, *regions: dict[str, str]) -> None:
        """Merge `regions`, each a mapping from fragment name to HTML in which a parent precedes its children."""
        self._html_by_name = {name: html for region in regions for name, html in region.items()}

    def __getitem__(self, name: str) -> SafeString:
        return self._render_fragment(name, set())

    def render_changes(self, previous: "Fragments") -> str:
        """Return the HTML of the fragments that differ from `previous`. A child is not repeated after its parent."""
        rendered_names: set[str] = set()
        changed_names = (name for name, html in self._html_by_name.items() if previous._html_by_name.get(name) != html)
        return "".join(
            self._render_fragment(name, rendered_names) for name in changed_names if name not in rendered_names
        )

    def _render_fragment(self, name: str, rendered_names: set[str]) -> SafeString:
        """Return the fragment `name` with its children expanded, and add all their names to `rendered_names`."""
        rendered_names.add(name)
        html = _PLACEHOLDER_PATTERN.sub(
            lambda match: self._render_fragment(match[1], rendered_names), self._html_by_name[name]
        )
        return mark_safe(f'<live-fragment id="{name}">{html}</live-fragment>')
