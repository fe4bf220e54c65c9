import re

from examples.benchmarks.tables import text


def test_it_scores_every_method(tmp_path, capsys):
    text.main(["--out", str(tmp_path), "--tables", "films", "--smoke"])
    assert re.search(r"\| films( \| \d\.\d+ \(\d+ s\)){4} \|", capsys.readouterr().out)
