"""The evaluation report on a phone. It is in this package to share the browser."""

from tests.report.test_readability import render_example_report

PHONE = {"width": 390, "height": 844}
PAGE_PADDING_PX = 16


def test_confusion_matrix_fits_phone(browser):
    with browser.new_context(viewport=PHONE) as context:
        page = context.new_page()
        page.set_content(render_example_report())
        matrix_box = page.locator("table.matrix").bounding_box()
        assert matrix_box["x"] + matrix_box["width"] <= PHONE["width"] - PAGE_PADDING_PX
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        assert page.locator("td.diagonal").all_inner_texts()[:3] == ["100", "5", ""]
