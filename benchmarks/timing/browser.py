"""Time interactions with a report in a browser. It needs Chromium on PATH."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from timing.measurement import time_call


def time_interactions(report_path: Path) -> Iterator[tuple[str, float]]:
    """Yield each interaction's name and duration in seconds."""
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        table = page.locator("[data-kind=grid]")

        def open_page() -> None:
            page.goto(report_path.resolve().as_uri())
            expect(page.locator("figure").first).to_have_attribute("data-state", "drawn")

        def load_candidates() -> None:
            table.locator(".view").select_option("Candidates")
            expect(table).to_have_attribute("data-state", "drawn")

        yield "open", time_call(open_page)
        table.scroll_into_view_if_needed()
        expect(page.locator("[data-state=drawing]")).to_have_count(0)
        expect(table).to_have_attribute("data-state", "drawn")
        yield "load the candidates", time_call(load_candidates)
        yield "sort", time_call(lambda: table.get_by_role("button", name="sigma").dispatch_event("click"))
        yield "filter", time_call(lambda: table.get_by_label("Filter name").fill("ni@"))
