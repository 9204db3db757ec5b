"""The server's web page, in Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect

import trtship
from tests import networks
from tests.browser import HTML_INJECTION, open_sandboxed_page
from tests.serving.servers import ServerProcess
from tests.synthetic_images import create_scene, encode_image
from trtship.errors import ImageError
from trtship.runtime import decode_image

TOKEN = "0123456789abcdef"
DROP_FILE_SCRIPT = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def test_page_prompts_for_token_draws_boxes_and_escapes_markup(detector_bundle, tmp_path, monkeypatch):
    bundle = shutil.copytree(detector_bundle, tmp_path / "markup.bundle")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["description"]["labels"] = [HTML_INJECTION + name for name in networks.CLASSES]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    image = encode_image(create_scene(0, 240, 180))
    expected = trtship.load(bundle, max_detections=3).predict(image)
    monkeypatch.setenv("TRTSHIP_TOKEN", TOKEN)
    with (
        ServerProcess(bundle, "--max-detections", 3) as server,
        open_sandboxed_page(base_url := f"http://{server.address}/") as page,
    ):
        page.goto(base_url)
        page.evaluate(DROP_FILE_SCRIPT, [HTML_INJECTION, list(image)])
        expect(page.get_by_role("status")).to_have_text("Enter the server's token.")
        page.get_by_label("Token").fill(TOKEN)
        page.get_by_role("button", name="Submit").click()
        expect(page.locator("#rows td:first-child")).to_have_text(expected.labels)
        expect(page.locator("#source")).to_have_text(HTML_INJECTION)
        expect(page.locator("#model-info")).to_contain_text("markup")
        expect(page.get_by_role("status")).to_have_text("Detections: 3.")
        assert page.locator("img").count() == 1 and page.title() == "trtship"

        image_box, box = page.locator("#image").bounding_box(), page.locator("#boxes div").last.bounding_box()
        left, top = box["x"] - image_box["x"], box["y"] - image_box["y"]
        assert [left, top, left + box["width"], top + box["height"]] == pytest.approx(expected.xyxy[0], abs=1)

        with pytest.raises(ImageError) as decode_error:
            decode_image(HTML_INJECTION.encode())
        page.set_input_files(
            "#file-input", {"name": "page.jpg", "mimeType": "image/jpeg", "buffer": HTML_INJECTION.encode()}
        )
        expect(page.get_by_role("status")).to_have_text(str(decode_error.value))
        expect(page.locator("#rows tr")).to_have_count(0)

        page.get_by_role("link", name="API").click()
        expect(page.locator('[data-path="/predict"]')).to_be_visible()
