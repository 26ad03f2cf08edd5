"""The page in headless Chromium, with no network."""

import shutil
from io import BytesIO
from xml.etree import ElementTree

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 180_000

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser(programs):
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--enable-unsafe-swiftshader"]  # the second gives WebGL without a GPU
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a campaign's report. The test fails on any error, dialog or request."""
    page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)
    errors = []
    page.set_default_timeout(TIMEOUT_MS)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    local_urls = ((tmp_path / "report.html").as_uri(), "data:", "blob:")
    page.on("request", lambda request: request.url.startswith(local_urls) or errors.append(request.url))

    def open_report(campaign):
        page.goto(campaign.report(tmp_path / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert not errors


def wait_until_drawn(block):
    block.scroll_into_view_if_needed()
    expect(block).to_have_attribute("data-state", "drawn")
    return block


def get_block(page, kind):
    return wait_until_drawn(page.locator(f"[data-kind={kind}]").first)


def draw_all_blocks(page):
    for block in page.locator("[data-kind]").all():
        wait_until_drawn(block).locator(".view").select_option(
            index=block.locator(".view option").count() - 1, force=True
        )
        expect(wait_until_drawn(block).locator("svg, td").first).to_be_attached()


def get_column(table, name):
    index = table.locator("th button").all_inner_texts().index(name)
    return table.locator(f"td:nth-child({index + 1})").all_text_contents()


def download_figure(figure, kind):
    with figure.page.expect_download() as download:
        figure.get_by_role("button", name=kind).click()
    assert download.value.suggested_filename.endswith(kind.lower())
    return download.value.path()


def test_blocks_outside_the_viewport_are_not_drawn(open_report, doped_campaign):
    page = open_report(doped_campaign)
    get_block(page, "plot")
    assert page.locator("[data-kind=structure]").get_attribute("data-state") is None


def test_figure_downloads_as_svg_and_high_resolution_png(open_report, doped_campaign):
    ranking = get_block(open_report(doped_campaign), "plot")
    image = ElementTree.parse(download_figure(ranking, "SVG")).getroot()
    assert doped_campaign.query()["group"][0] in "".join(image.itertext())
    assert Image.open(download_figure(ranking, "PNG")).width > 3000


def test_all_blocks_draw_without_upload_buttons(open_report, doped_campaign):
    page = open_report(doped_campaign)
    draw_all_blocks(page)
    assert not page.locator(".modebar-btn[data-title*='hare'], .modebar a[href]").count()


def count_red_pixels(image):
    pixels = Image.open(image).convert("RGB").getcolors(2**24)
    return sum(count for count, (red, green, blue) in pixels if red > 200 and max(green, blue) < 40)


def test_saliency_replaces_element_colors(open_report, doped_campaign):
    structure = get_block(open_report(doped_campaign), "structure")
    assert count_red_pixels(download_figure(structure, "PNG")) > 500  # the oxygen
    structure.locator(".color-mode").select_option("saliency")
    assert count_red_pixels(BytesIO(wait_until_drawn(structure).screenshot())) == 0


def test_rotating_one_scene_rotates_the_other(open_report, doped_campaign):
    page = open_report(doped_campaign)
    structure = get_block(page, "structure")
    box = structure.locator(".plot").bounding_box()
    eyes = "plot => [plot.layout.scene.camera.eye, plot.layout.scene2.camera.eye]"
    before = structure.locator(".plot").evaluate(eyes)
    drag_mouse(page, [(box["x"] + x, box["y"] + 200) for x in (200, 300)])
    after = structure.locator(".plot").evaluate(eyes)
    assert after[0] == after[1] != before[0]


def drag_mouse(page, path):
    page.mouse.move(*path[0])
    page.mouse.down()
    for point in path[1:]:
        page.mouse.move(*point, steps=2)
    page.mouse.up()


def test_a_selected_region_shows_its_facets_dopants_and_coordination(open_report, doped_campaign):
    figure = get_block(open_report(doped_campaign), "map")
    box = figure.locator(".nsewdrag").bounding_box()
    centers = figure.locator(".scatterlayer .point").evaluate_all(
        "points => points.map(point => point.getBoundingClientRect()).map(box => box.x + box.width / 2)"
    )
    count = len(centers) // 2
    middle = sum(sorted(centers)[count - 1 : count + 1]) / 2
    left = box["x"] + 12
    top = box["y"] + 12
    bottom = box["y"] + box["height"] - 2
    drag_mouse(figure.page, [(left, top), (middle, top), (middle, bottom), (left, bottom)])
    expect(figure.locator(".region strong")).to_have_text(f"{count} of {len(centers)} selected")
    assert figure.locator(".region h4").all_text_contents()[:3] == ["facet", "dopant", "coordination"]
    facets = figure.locator(".region h4 ~ .frequency").filter(has_text="1").locator("span").all_inner_texts()
    assert (
        sum(int(n) for name, n in zip(facets[::2], facets[1::2], strict=True) if name in ("100", "111"))
        == count
    )


def test_the_table_sorts_and_filters_all_rows(open_report, doped_campaign):
    table = get_block(open_report(doped_campaign), "grid")
    rows = doped_campaign.query(by="candidate")
    table.locator(".view").select_option("Candidates")
    expect(table.locator(".count")).to_have_text(f"Rows 1 to 25 of {len(rows)}")
    table.get_by_role("button", name="Next").click()
    assert get_column(table, "name") == list(rows["name"][25:50])
    for ascending in (True, False):
        table.get_by_text("energy", exact=True).click()
        energies = rows["energy"].sort_values(ascending=ascending)[:25]
        assert get_column(table, "energy") == [f"{energy:.3f}".replace("nan", "") for energy in energies]
    limit = round(rows["predicted"].median(), 2) + 0.0005
    table.get_by_label("Filter dopant", exact=True).fill("=ni")
    table.get_by_label("Filter predicted").fill(f">-50 <{limit:.4f}")
    expected = rows[(rows["dopant"] == "Ni") & (rows["predicted"] < limit)]
    assert 0 < len(expected) < len(rows) and set(get_column(table, "name")) == set(expected["name"])
    table.get_by_label("Filter predicted").fill("low")
    expect(table.locator(".count")).to_have_text("No row matches")


def test_molecules_draw(open_report, molecule_campaign):
    page = open_report(molecule_campaign)
    draw_all_blocks(page)
    assert {"Molecules", "Reactions"} < set(page.locator("nav a").all_inner_texts())


def test_a_campaign_with_no_results_draws(open_report, pending_campaign):
    page = open_report(pending_campaign[0])
    draw_all_blocks(page)
    assert page.locator("nav a").all_inner_texts() == ["Answer", "Table", "Methods"]


def test_names_stay_text(open_report, markup_campaign):
    campaign, markup = markup_campaign
    page = open_report(campaign)
    best = campaign.query()["name"][0]
    assert page.title().startswith(markup) and page.locator(".introduction").first.inner_text().startswith(
        best
    )
    ranking = get_block(page, "plot")
    assert ranking.locator(".ytick text").first.text_content().startswith(markup[:20])
    ranking.locator(".scatterlayer .point").last.hover(force=True)
    expect(ranking.locator(".hovertext")).to_contain_text(markup)
    assert markup[:20] in "".join(ElementTree.parse(download_figure(ranking, "SVG")).getroot().itertext())
    assert get_column(get_block(page, "grid"), "name")[0] == best
    expect(get_block(page, "map").locator(".region")).to_contain_text(markup)
    draw_all_blocks(page)
    expect(page.locator("[data-title='Dopant × facet'] .ytick text").first).to_contain_text(markup)
    assert not page.locator("img, main b, th i").count()
