"""The page in headless Chromium, controlled by a script in a parent frame."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest

import streamscale as ss

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")

DRIVER_PAGE = """<!doctype html><meta charset="utf-8">
<iframe src="page.html" width="1280" height="800"></iframe><pre></pre>
<script>onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  const visible = () => all("#columns th span").filter((name) => name.checkVisibility());
  const names = () => visible().map((name) => name.textContent);
  document.querySelector("pre").textContent = JSON.stringify((() => { BODY })());
};</script>"""


def run_in_browser(directory, script):
    """Run the function body `script` against `directory`/page.html, and return its result."""
    driver = directory / "driver.html"
    driver.write_text(DRIVER_PAGE.replace("BODY", script), "utf-8")
    command = [
        CHROMIUM,
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
        *(f"--user-data-dir={directory / 'profile'}", "--allow-file-access-from-files"),
        *("--dump-dom", driver.as_uri()),
    ]
    process = subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=120, check=True
    )
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", process.stdout, re.DOTALL)[1]))


def test_thousand_columns_fit_viewport_and_can_be_filtered(tmp_path):
    values = np.random.default_rng(36).normal(size=(500, 1000))
    values[:, 123] = values[:, 900] = 1
    names = [f"sensor_{i}" for i in range(999)] + ["long" * 60]
    frame = pl.DataFrame(values, schema=names)
    frame = frame.with_columns(sensor_5=1.7e18 - pl.col("sensor_5") * 1e9)
    method = "fill(median) | clip(low=-9) | asinh | winsorize(0.01, 0.99) | standard"
    ss.fit(frame, {"long*": method}).report(tmp_path / "page.html", frame)
    assert (tmp_path / "page.html").stat().st_size < 3e6
    state = run_in_browser(
        tmp_path,
        """
        const search = page.querySelector("input"), root = page.documentElement;
        const state = {
          all: names().length,
          drawn: all("path").filter((path) => path.getBoundingClientRect().height == 40).length,
          overflow: root.scrollWidth - root.clientWidth,
          fill: getComputedStyle(page.querySelector(".after path")).fill,
        };
        page.querySelector("button").click();
        state.constant = names();
        search.value = "SENSOR_12";
        search.dispatchEvent(new Event("input"));
        return {...state, both: names(), status: page.querySelector("output").value};
        """,
    )
    assert state == {
        "all": 1000,
        "drawn": 2000,
        "overflow": 0,
        "fill": "rgb(38, 103, 201)",
        "constant": ["sensor_123", "sensor_900"],
        "both": ["sensor_123"],
        "status": "1 of 1000 columns",
    }


def test_names_and_keys_are_escaped(tmp_path):
    names = ["</script><u>a</u>", '"><u id="b">', "&amp; größe 数 <!--"]
    frame = pl.DataFrame({name: [1, 2] for name in names})
    frame = frame.with_columns(pl.lit("<u>key</u>").alias("<u>by"), pl.lit("").alias("<u>left"))
    scaler = ss.fit(frame, by="<u>by", where="\"<u>left\" != '<u>where'")
    scaler.report(tmp_path / "page.html", frame)
    visible, elements, text = run_in_browser(
        tmp_path, 'return [names(), all("u").length, page.body.innerText];'
    )
    assert (visible, elements) == (names, 0)
    assert all(part in text for part in ("<u>by='<u>key</u>'", "<u>left", "<u>where"))
