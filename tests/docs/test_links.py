import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def iter_anchors(page):
    """Yield GitHub's anchors: lower case, no punctuation, hyphens for spaces, and numbered duplicates."""
    slug_counts = Counter()
    for heading in re.findall(r"^#+ (.+)", read_prose(page), flags=re.M):
        slug = re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        yield f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug
        slug_counts[slug] += 1


def iter_broken_links(page):
    # Code is no link, though a SMILES such as `[C](O)` looks like one.
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", read_prose(page))):
        link = urlsplit(target)
        path = page.parent / unquote(link.path) if link.path else page
        if not link.scheme and (
            not path.exists() or (link.fragment and link.fragment not in iter_anchors(path))
        ):
            yield target


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    assert list(iter_broken_links(page)) == []


def test_a_missing_page_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## `[a]` b?\n```\n# c\n```\n[1](#a-b) [2](#c) [3](gone.md) [4](page.md) `[C](O)`")
    assert list(iter_broken_links(page)) == ["#c", "gone.md"]
