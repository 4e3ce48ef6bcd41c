"""Makes links from the manual to the repository's other files work in the MkDocs site.

On GitHub, a relative link from a page to an example simply works. The site holds only `docs/`, so
these hooks copy each such file into the site as text, and point the link at the copy.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

_DOCS = Path(__file__).resolve().parent
_UPWARD_LINK = re.compile(r"(?<=\]\()\.\./[^)#]+")


def on_files(files, config):
    """Adds a copy of each file outside `docs/` to which a page links."""
    targets = {
        _target(page, link)
        for page in files.documentation_pages()
        for link in _UPWARD_LINK.findall(page.content_string)
    }
    for target in sorted(targets):
        # A missing target is left to MkDocs, which warns of the broken link.
        if target.is_file() and not target.is_relative_to(_DOCS):
            files.append(File.generated(config, _copy_of(target), content=target.read_bytes()))
    return files


def on_page_markdown(markdown, page, **_):
    """Returns the page's text with its links out of `docs/` pointed at the copies."""

    def redirect(match):
        target = _target(page.file, match[0])
        if target.is_relative_to(_DOCS):
            return match[0]
        return os.path.relpath(_copy_of(target), Path(page.file.src_uri).parent)

    return _UPWARD_LINK.sub(redirect, markdown)


def _target(page, link):
    """Returns the absolute path to which a relative link on the page leads."""
    return (_DOCS / page.src_uri).parent.joinpath(link).resolve()


def _copy_of(target):
    """Returns the path in the site of a file's copy. Its ending makes browsers display it."""
    return f"repository/{target.relative_to(_DOCS.parent).as_posix()}.txt"
