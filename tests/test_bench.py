"""`tokenloom bench` against the real server. It checks what is reported, never how fast."""

import json
from xml.etree import ElementTree

from tokenloom.cli import main


def test_a_race_reports_every_figure(server, tmp_path, capsys):
    urls, chart = [f"a<b={server.url}", f"{server.url}/v1"], tmp_path / "chart.svg"
    assert (
        main(["bench", *urls, "-w", "extract", "--rounds", "1", "--api-key", "secret", "--json", "--chart", str(chart)])
        == 0
    )
    (result,) = json.loads(capsys.readouterr().out)["results"]
    first, second = result["servers"]
    assert result["ratio"] == first["rate"] / second["rate"] and 0 < first["gap_p50_ms"] <= first["gap_p99_ms"]
    assert "a<b" in "".join(ElementTree.parse(chart).getroot().itertext())


def test_a_refusal_is_one_line(server, capsys):
    assert main(["bench", server.url]) == 1
    assert "answered 401" in capsys.readouterr().err
