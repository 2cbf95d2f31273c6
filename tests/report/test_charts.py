import subprocess
import sys

import pytest

from confssl.report import charts


@pytest.fixture
def packaged_path(tmp_path, monkeypatch):
    monkeypatch.setenv("CONFSSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(charts, "_get_packaged_path", lambda: tmp_path / "shipped.js")
    return tmp_path / "shipped.js"


def test_packaged_script_needs_no_cache(packaged_path):
    packaged_path.write_text("shipped")
    assert charts.load_vega_script().partition("*/\n")[2] == "shipped"
    assert not (packaged_path.parent / "cache").exists()


def test_missing_script_is_bundled_and_cached(packaged_path):
    script = charts.load_vega_script()
    assert "vegaEmbed" in script and "</script" not in script
    assert (packaged_path.parent / "cache" / packaged_path.name).read_text(encoding="utf-8") == script.partition(
        "*/\n"
    )[2]


def test_script_includes_licences(packaged_path):
    packaged_path.write_text("shipped")
    notices = charts.load_vega_script().partition("*/")[0]
    assert all(phrase in notices for phrase in ("Interactive Data Lab", "Redistributions in binary", "Mike Bostock"))


def test_script_loads_with_only_the_build_dependencies():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['numpy', 'pandas', 'rich', 'pydantic'])); "
        "from confssl.report.charts import load_vega_script; load_vega_script()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
