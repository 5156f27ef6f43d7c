"""Launch options and navigation helpers for Playwright."""

from playwright.sync_api import expect

DISABLED_FEATURES = [
    # The address bar's popups are web pages, which load for each window and take a third of the browser's time.
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup"),
    # This list replaces Playwright's own, which prevents background requests and delayed input.
    *("AimEnabled", "MediaRouter", "NetworkTimeServiceQuerying", "OptimizationHints", "PreconnectToSearch"),
    *("HttpsUpgrades", "AvoidUnnecessaryBeforeUnloadCheckSync", "DestroyProfileOnBrowserClose"),
    *("LensOverlay", "PaintHolding"),
    # Each of these starts renderer processes that no test needs.
    *("SpareRendererForSitePerProcess", "RenderDocument", "InitialWebUI", "WebUIReloadButton"),
]
MARK_FIRST_MESSAGE_SCRIPT = "document.addEventListener('htmx:wsAfterMessage', () => document.body.dataset.live = 'yes')"


def wait_until_ready(page):
    """Wait for the page's scripts, which may move the focus, and its socket's first message, which replaces buttons."""
    page.wait_for_load_state()
    if page.locator("#socket").count():
        expect(page.locator("body")).to_have_attribute("data-live", "yes")


def click_button(page, name):
    """Click a button and wait for the next page to load. Playwright alone returns when that navigation starts."""
    wait_until_ready(page)
    page.get_by_role("button", name=name, exact=True).click()
    page.wait_for_load_state()
