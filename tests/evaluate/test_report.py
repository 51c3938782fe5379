"""The page that `eval --report` writes, in a real browser."""

import json
import os
import shutil
from pathlib import Path

import pytest

from qtool import api
from tests.helpers import tiny
from tests.helpers.quantizing import GPTQ

MARKUP = (
    '</td></svg><script>document.title="ran"</script><img src=x onerror="document.title=1">{{ 7*7 }}&amp;'
)
NAME = '<b>"m"&\''


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage")
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path_factory.mktemp('browser')}"]
    for flag in [*flags, *(f"--disable-{each}" for each in quiet), *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.mark.slow
def test_the_page_shows_the_results_and_users_text_stays_text(qtool, model, text, browser):
    layers = api.quantize(model, GPTQ, NAME).manifest["layers"]
    Path("<i>.txt").write_text(MARKUP)
    texts = ["--text", text, "--text", "<i>.txt", "--limit", 3, "--prompt", MARKUP, "--prompt", "The man"]
    scores = qtool("eval", NAME, "--reference", model, *texts, "--report", "r.html", "--json").json
    browser.set_window_size(1100, 900)
    browser.get(Path(scores["report"]).as_uri())

    def find(selector):
        return browser.find_elements("css selector", selector)

    def texts_of(selector):
        return [each.get_attribute("textContent") for each in find(selector)]

    assert browser.title == f"qtool eval: {NAME}" and texts_of("h1") == [NAME]
    assert not find("script, img, b, td i") and browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert texts_of(".prompt") == [MARKUP, "The man"] and texts_of("#by-text figcaption span")[1] == "<i>.txt"
    assert any(start and MARKUP.startswith(start) for start in texts_of("#worst-windows .text"))
    assert f"{scores['kl']:.4g}" in texts_of("#scores tr:last-child td")

    bars = find("#by-text rect")
    heights, kl = [bar.rect["height"] for bar in bars], [each["kl"] for each in scores["texts"].values()]
    assert len(bars) == 4 and sum(heights[:3]) / 3 / heights[3] == pytest.approx(kl[0] / kl[1], rel=0.05)
    points = {p.get_attribute("textContent").split(":")[0]: p.rect["y"] for p in find("#by-layer circle")}
    assert points.keys() == layers.keys()
    assert min(points, key=points.get) == max(layers, key=lambda name: layers[name]["output_error"])

    answers = [api.generate(each, "The man", chat=True, max_new_tokens=64).text for each in (NAME, model)]
    visible = {"\0": None, "\r": "\n"}  # as HTML's parser reads them
    assert texts_of(".answer")[2:] == [
        a.replace("\r\n", "\n").translate(str.maketrans(visible)) for a in answers
    ]
    left, right = (cell.rect for cell in find(".answer")[:2])
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"] + 1
    browser.set_window_size(400, 800)
    assert browser.execute_script("const e = document.documentElement; return e.scrollWidth <= e.clientWidth")


@pytest.mark.slow
def test_a_failed_gate_still_writes_it_and_nothing_is_replaced_unasked(qtool, model, text):
    command = [
        "eval",
        model,
        "--quant",
        "int4",
        "--reference",
        model,
        "--text",
        text,
        "--limit",
        1,
        "--report",
    ]
    failed = qtool(*command, "r.html", "--max-kl", 0, "--json")
    assert failed.code == 4 and "A gate failed. KL is" in Path(json.loads(failed.out)["report"]).read_text()
    refused = qtool(*command, "r.html")
    refused.refused(2, "--force")
    assert "Quantizing" not in refused.err
    for source in (text, model / "config.json"):
        qtool(*command, source, "--force").refused(2, "replace the input")
    assert (
        qtool(*command, "r.html", "--force").code == 0 and "A gate failed" not in Path("r.html").read_text()
    )
    qtool("eval", model, "--text", text, "--prompt", "a").refused(2, "--report")


def test_only_a_page_that_is_no_input_is_replaced(qtool, model, text):
    (page := model / "page.html").write_bytes(text.read_bytes())
    command = ["eval", model, "--text", text, "--limit", 1, "--report", page, "--force"]
    qtool(*command, "--quant", {"linear:int4-gptq": {}}, "--calibration", page).refused(
        2, "replace the input"
    )
    qtool(*command, "--seq-length", 8, "--prompt", " the" * 9).refused(2, "hold 8", "raise --seq-length")
    assert page.read_bytes() == text.read_bytes()
    assert qtool(*command).code == 0 and "Loss by text" in page.read_text()


def test_without_a_reference_or_a_record_it_says_what_is_missing(qtool, tmp_path, text):
    model = tiny.write(tmp_path / "short", max_position_embeddings=8)
    assert qtool("eval", model, "--text", text, "--limit", 2, "--report", "r.html").code == 0
    page = Path("r.html").read_text()
    assert "Loss by text" in page and "no record" in page and page.count('class="text answer"') == 2


@pytest.mark.slow
def test_several_texts_are_scored_apart_and_together(qtool, model, text):
    Path("b.txt").write_text("A short second text.")
    options = ["--quant", "int4", "--reference", model, "--limit", 2, "--json"]
    both = qtool("eval", model, "--text", text, "--text", "b.txt", *options).json
    alone = qtool("eval", model, "--text", "b.txt", *options).json
    assert both["texts"]["b.txt"] == alone["texts"]["b.txt"]
    assert both["kl"] == pytest.approx(
        sum(t["kl"] * t["tokens"] for t in both["texts"].values()) / both["tokens"]
    )
