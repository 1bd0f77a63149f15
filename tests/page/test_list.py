"""The status page's list of many slots, in a real Chromium."""

import pytest

from tests.page.fixed_site import FixedSite
from tests.page.locators import row
from trtd.status.report import WARNING, Estimate, Progress, RowDetail, TargetStatus

pytestmark = pytest.mark.page

PHONE = {"width": 360, "height": 740}


@pytest.fixture
def fixed():
    fixed = FixedSite()
    fixed.add(*(f"m{n:03}" for n in range(310)))
    yield fixed
    fixed.close()


def shown(page):
    names = page.locator("#slots > li:not([hidden]) .name").all_text_contents()
    return [name.removesuffix("@default") for name in names]


def is_uncovered(locator):
    return locator.evaluate("""(it) => {
        const { left, top, width, height } = it.getBoundingClientRect();
        return it.contains(document.elementFromPoint(left + width / 2, top + height / 2));
    }""")


def test_failures_holds_and_warnings_come_first_and_are_counted_apart(page, expect, fixed):
    fixed.change("m304", notes=("a note", f"{WARNING}it runs on the CPU"))
    fixed.change("m305", state="waiting", held=True)
    fixed.change("m306", state="failed", error="no good")
    fixed.change("m307", state="pinned")
    fixed.change("m308", state="queued", queue_position=2, estimate=Estimate(60, 180))
    fixed.change("m309", state="queued", queue_position=1)
    fixed.target = TargetStatus("default", notes=("It builds for any GPU.",))
    page.goto(fixed.url)

    counts = ["1 failed", "1 held", "1 warning", "2 queued", "1 pinned", "304 ready"]
    expect(page.locator("#standings > :visible")).to_have_text(counts)
    assert shown(page)[:7] == ["m306", "m305", "m304", "m309", "m308", "m307", "m000"]
    assert is_uncovered(page.get_by_text("it runs on the CPU"))
    assert is_uncovered(page.get_by_text("It builds for any GPU."))
    assert "trtd unpin" in row(page, "m307").text_content()
    assert "2nd in the queue, done in about 3m" in row(page, "m308").text_content()

    page.get_by_role("button", name="1 warning").click()
    page.reload()
    expect(page.get_by_role("status")).to_have_text("1 of 310 slots")
    assert shown(page) == ["m304"]


def test_a_page_that_is_scrolled_down_says_that_the_daemon_has_stopped(page, expect, fixed):
    page.goto(fixed.url)
    row(page, "m200").scroll_into_view_if_needed()
    fixed.stop_serving()

    expect(page.get_by_role("alert")).to_contain_text("trtd does not answer")
    assert is_uncovered(page.get_by_role("alert"))
    assert row(page, "m200").locator(".state").inner_text() == "was ready"


def test_a_proxys_error_is_not_taken_for_the_daemons_words(page, expect, fixed):
    page.route("**/page.json", lambda route: route.fulfill(status=404, body="no such route"))
    page.goto(fixed.url)
    expect(page.get_by_role("alert")).to_contain_text("trtd does not answer")


def test_the_filter_finds_what_rows_show_and_pasted_file_names(page, expect, fixed):
    fixed.add("vision/yolo", "my café", "alias")
    fixed.change("m001", state="failed", serving="none", error="bad")
    fixed.change("m002", state="failed", serving="stale", error="no such engine, as said already")
    fixed.change("m003", notes=(f"{WARNING}mind the gap",))
    fixed.change("m004", precision="fp16")
    fixed.change("alias", detail=RowDetail(sources={"/srv/x/export_7.onnx": (None, None)}))
    page.goto(fixed.url)
    expect(page.get_by_role("status")).to_have_text("313 slots")

    for text, models in {
        "no engine": ["m001"],
        "failed  No  Engine": ["m001"],
        "serves stale": ["m002"],
        "m002 ready": [],
        "warning": ["m003"],
        "gap mind": ["m003"],
        "FP16": ["m004"],
        "yolo.onnx": ["vision/yolo"],
        "vision/yolo.toml:": ["vision/yolo"],
        "'/mnt/models/vision/yolo.onnx.data'": ["vision/yolo"],
        "/engines/default/vision/yolo@default/model.engine": ["vision/yolo"],
        "my cafe\u0301.onnx": ["my café"],
        "export_7.onnx": ["alias"],
        "(.*": [],
    }.items():
        page.get_by_role("searchbox").fill(text)
        assert shown(page) == models, text
    expect(page.get_by_text("No slot matches")).to_be_visible()


def test_a_filtered_list_starts_at_its_top_and_outlasts_a_reload(page, expect, fixed):
    page.goto(fixed.url)
    row(page, "m300").scroll_into_view_if_needed()
    page.keyboard.type("/m1")
    assert is_uncovered(row(page, "m100"))

    page.reload()
    expect(page.get_by_role("status")).to_have_text("100 of 310 slots")
    expect(page.get_by_role("searchbox")).to_have_value("m1")
    assert page.url == f"{fixed.url}?q=m1"


def test_the_keyboard_reaches_every_row_and_updates_leave_its_focus(page, expect, fixed):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    fixed.change("m001", notes=("a note",))
    page.goto(fixed.url)
    button = row(page, "m001").get_by_role("button")
    button.wait_for()
    press("/", "ArrowDown", "End", *["ArrowUp"] * 30)
    expect(row(page, "m279").get_by_role("button")).to_be_focused()
    assert is_uncovered(row(page, "m279"))
    press("Home", "Tab", "Enter")
    expect(page.get_by_text("a note")).to_be_visible()

    # It moves up, changes in place, and moves down.
    for fields, said in (
        ({"state": "building", "progress": Progress("compiling", 0.5, 3)}, "50%"),
        ({"progress": Progress("compiling", 0.9, 5)}, "90%"),
        ({"state": "ready", "progress": None, "notes": ("a new note",)}, "a new note"),
    ):
        fixed.change("m001", **fields)
        expect(row(page, "m001")).to_contain_text(said)
        assert button.evaluate("(it) => it === document.activeElement")
    assert shown(page)[:3] == ["m000", "m001", "m002"]


def test_a_thousand_open_rows_fit_a_phone_and_only_those_in_view_are_polled(page, expect, fixed):
    fixed.add(*(f"{'long_' * 20}/{n}" for n in range(690)))
    fixed.change("m000", state="failed", error="x" * 500)
    page.set_viewport_size(PHONE)
    page.goto(fixed.url)
    expect(page.get_by_role("status")).to_have_text("1000 slots")
    page.locator(".details").evaluate_all("(all) => all.forEach((it) => (it.hidden = false))")

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    for _ in range(2):
        page.wait_for_event("request", lambda request: "page.json" in request.url)
    assert 0 < sum("slot.json" in url for url in requests) < 40
    for text in ("", "long"):
        page.get_by_role("searchbox").fill(text)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
