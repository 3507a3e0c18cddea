"""Every screen of the console, in Chromium. Any script error or breach of the page's policy fails a test."""

import os
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect, sync_playwright

from cnnreg import Client, Registry
from cnnreg.cli.main import cli
from cnnreg.registry import aliases
from tests.http.support import PHOTO, register_child
from tests.servers import TOOLS, program
from tests.serving import TOKEN, Server
from tests.support import CNNREG, LABELS, encode, picture, register_tiny

pytestmark = pytest.mark.integration

SCRIPT = "<script>alert(1)</script>"
MARKUP = "<img src=x onerror=alert(1)>"
CLASSES = (SCRIPT, *LABELS[1:3])
CURVES = [
    {"accuracy": epoch / 4, "loss": 1 / epoch, "val_accuracy": epoch / 5, "val_loss": 2 / epoch}
    for epoch in (1, 2, 3)
]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server with a token, on a registry with a past."""
    folder = tmp_path_factory.mktemp("console")
    registry = Registry(folder / "registry")
    first, _ = (register_tiny(registry, "pets", seed, CLASSES) for seed in (1, 2))
    training = {"mode": "freeze", "accuracy": 0.6, "epoch": 3, "images": {"train": 8, "held_out": 5}}
    register_child(registry, "kittens", first, details={"training": training | {"curves": CURVES}})
    for number in range(55):
        register_child(registry, f"spare{number}", first)
    registry.annotate(first, MARKUP)
    aliases.move(registry, "pets@prod", 1)
    for seed in range(12):
        picture(seed=seed).save(folder / f"{seed}.png")
    (data := folder / "data.csv").write_text(
        "file,class\n" + "".join(f"{n}.png,{CLASSES[n % 3]}\n" for n in range(12))
    )
    for command in (
        f"evaluate pets:1 {data}",
        f"evaluate pets:2 {data}",
        f"alias pets@prod 2 --gate {data} --share 10",
    ):
        CliRunner().invoke(cli, [*command.split(), "--registry", str(registry), "--device", "cpu"])
    aliases.move(registry, "pets@prod", 2, share=10)  # whatever the gate said
    with Server(registry, "--http", "127.0.0.1:0", "--token", TOKEN) as server:
        server.registry = registry
        yield server


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        yield page
    assert [fault for fault in faults if "Failed to load resource" not in fault] == []


@pytest.fixture
def visit(page, site):
    page.add_init_script(f"sessionStorage.setItem('cnnreg-token', '{TOKEN}')")
    return lambda screen: page.goto(f"{site.url}/#/{screen}")


def card(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def file(name, content=PHOTO):
    return {"name": name, "mimeType": "image/png", "buffer": content}


def test_the_token_is_asked_for_and_models_are_found_by_keyboard(page, site):
    page.goto(site.url)
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("The server refused that token.")
    page.keyboard.type(f"{TOKEN}\n")
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(50)
    page.get_by_role("button", name="Show more").press("Enter")
    expect(rows).to_have_count(57)
    page.get_by_role("searchbox").fill("zebra")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    page.get_by_role("searchbox").fill("CANARY")
    expect(rows).to_have_text([re.compile(r"pets.*prod → 1.*prod 10% canary → 2.*\d%")])
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("pets")
    expect(rows).to_contain_text(["pets:2", MARKUP])
    expect(card(page, "History")).to_contain_text("Sent 10% of prod to version 2")


def test_a_version_shows_its_lineage_figures_and_users_text_as_text(page, visit, site):
    visit("models/pets/1")
    expect(card(page, "Note")).to_contain_text(MARKUP)
    expect(card(page, "Labels")).to_contain_text(SCRIPT)
    expect(card(page, "Accuracy by class")).to_contain_text(SCRIPT)
    top1 = site.registry.versions("pets")[0].accuracy.top1
    expect(card(page, "Accuracy by protocol")).to_contain_text(f"{top1:.1%}")
    expect(card(page, "Preprocessing")).to_contain_text("32 × 32")
    assert page.locator("main script, main img").count() == 0
    page.get_by_role("link", name="kittens:1").click()
    expect(card(page, "Training").get_by_role("img", name="Held out: 60% at the end")).to_be_visible()
    expect(card(page, "Accuracy by protocol")).to_contain_text("cnnreg evaluate kittens:1 DATA")
    expect(card(page, "Where it came from").get_by_role("link")).to_have_text("pets:1")
    expect(card(page, "Next step")).to_contain_text("cnnreg alias kittens@prod 1 --expect none")
    visit("models/pets/2")
    expect(card(page, "Gates")).to_contain_text("pets:1")
    expect(card(page, "Next step")).to_contain_text("cnnreg rollback pets@prod")


def test_the_calls_to_copy_work(page, visit, tmp_path):
    (tmp_path / "cat.jpg").write_bytes(PHOTO)
    visit("models/pets/1")
    for client, runner in (("curl", "sh"), ("grpcurl", "sh"), ("Python", sys.executable)):
        page.get_by_label(client, exact=True).check()
        card(page, "Call it").get_by_role("button", name="Copy").click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        environment = os.environ | {"CNNREG_TOKEN": TOKEN, "PATH": f"{TOOLS}:{os.environ['PATH']}"}
        text = page.evaluate("navigator.clipboard.readText()")
        assert "bee" in subprocess.check_output(
            [runner, "-c", text], cwd=tmp_path, env=environment, text=True
        )


def test_two_versions_side_by_side(page, visit, site):
    visit("compare?a=pets@prod")
    expect(page.get_by_text("Choose two versions")).to_be_visible()
    page.get_by_label("Candidate").fill("pets:9")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("pets")
    page.get_by_label("Candidate").fill("pets:2")
    page.keyboard.press("Enter")
    before, after = (each.accuracy.top1 for each in site.registry.versions("pets"))
    expect(card(page, "Accuracy")).to_contain_text(f"{before:.1%}{after:.1%}")
    expect(card(page, "Recall by class")).to_contain_text(SCRIPT)
    page.reload()
    expect(card(page, "Details").locator("mark")).to_have_text([MARKUP, "–"])


def test_trying_photos_with_a_bad_file_overlays_and_two_models(page, visit, site):
    visit("try?model=pets:1")
    files = [file(MARKUP), file("notes.png", b"text"), file("scan.tif", encode(picture(), "TIFF"))]
    page.locator("input[type=file]").set_input_files(files)
    expect(card(page, "notes.png").get_by_role("alert")).to_contain_text("not an image")
    expect(card(page, "scan.tif")).to_contain_text("your browser can't show it")
    page.get_by_label("Protocol").select_option("ten-crop")
    with Client(site.address, token=TOKEN) as client:
        (record,) = client.classify("pets:1", PHOTO, tta="ten-crop")
        (located,) = client.locate("pets:1", PHOTO)
    photo = card(page, MARKUP)
    expect(photo.locator(".bars li")).to_have_text(
        [f"{each.label}{each.probability:.1%}" for each in record.top]
    )

    page.get_by_label("Crops").check()
    expect(photo).to_contain_text("ten-crop took 10 views")
    page.get_by_label("Boxes").check()
    expect(photo.locator(".frame.box")).to_have_count(1)
    image, box = photo.locator("img").bounding_box(), photo.locator(".frame.box").first.bounding_box()
    x0, y0, x1, y1 = located.boxes[0].box
    assert (box["width"] / image["width"], box["height"] / image["height"]) == pytest.approx(
        ((x1 - x0) / 64, (y1 - y0) / 48), abs=0.02
    )
    page.get_by_label("Score map").check()
    maps = set()
    for label in CLASSES:
        photo.get_by_label("Class to map").select_option(label)
        maps.add(photo.locator("canvas").evaluate("canvas => canvas.toDataURL()"))
    assert len(maps) == 3

    page.get_by_label("Second model").fill("pets:2")
    page.keyboard.press("Enter")
    expect(photo.get_by_role("link")).to_have_text(["pets:1", "pets:2"])
    page.get_by_role("button", name="Remove notes.png").click()
    expect(card(page, "notes.png")).to_have_count(0)


@pytest.mark.parametrize(
    "event",
    ["new DragEvent('drop', {dataTransfer: data})", "new ClipboardEvent('paste', {clipboardData: data})"],
)
def test_photos_can_be_dropped_and_pasted(page, visit, event):
    visit("try?model=pets:1")
    expect(page.get_by_role("button", name="Choose photos")).to_be_visible()
    add = "const data = new DataTransfer(); data.items.add(new File([new Uint8Array(bytes)], 'a.png'))"
    page.evaluate(f"bytes => {{ {add}; dispatchEvent({event}) }}", list(PHOTO))
    expect(card(page, "a.png").locator(".bars li")).to_have_count(3)


def test_live_figures_follow_the_calls(page, visit, site):
    visit("live")
    expect(page.get_by_role("heading", name="Batch sizes")).to_be_visible()
    with Client(site.address, token=TOKEN) as client:
        records = client.classify("kittens", [PHOTO] * 7)
    expect(card(page, "kittens:1")).to_contain_text("7 images")
    expect(card(page, "kittens:1").locator(".bars li")).to_have_text([f"{records[0].top[0].label}100.0%"])
    expect(page.locator(".tile", has_text="Median latency")).to_contain_text(re.compile(r"\d m?s"))


def test_no_screen_is_wider_than_a_phone(page, visit):
    page.set_viewport_size({"width": 360, "height": 700})
    for screen, title in [
        ("models", "Models"),
        ("models/pets", "History"),
        ("models/pets/2", "Gates"),
        ("compare?a=pets:1&b=pets:2", "Details"),
        ("live", "Latency"),
        ("try?model=pets:1&other=pets:2", "Try it"),
    ]:
        visit(screen)
        expect(page.get_by_role("heading", name=title, exact=True)).to_be_visible()
        if title == "Try it":
            page.locator("input[type=file]").set_input_files(file("long" * 30))
            expect(page.locator(".bars")).to_have_count(2)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, screen


def test_ui_on_an_empty_registry_explains_each_screen_and_its_own_end(page, tmp_path):
    command = [*CNNREG, "ui", "--port", "0", "--device", "cpu", "--registry", tmp_path / "none"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            page.goto(url := process.stdout.readline().split()[-1])
            for screen in ("Models", "Compare", "Try it"):
                page.get_by_role("link", name=screen, exact=True).click()
                expect(page.get_by_role("heading", level=1)).to_have_text(screen)
                expect(card(page, "The registry is empty")).to_contain_text("cnnreg export resnet50")
            for screen, message in (("models/absent", "no model 'absent'"), ("nowhere", "no such screen")):
                page.goto(f"{url}/#/{screen}")
                expect(page.get_by_role("alert")).to_contain_text(message)
            page.get_by_role("link", name="Live").click()
            expect(page.get_by_text("No image has been classified yet")).to_be_visible()
        finally:
            process.terminate()
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    assert not (tmp_path / "none").exists()
