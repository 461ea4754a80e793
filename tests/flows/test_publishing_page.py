"""The snippets of docs/publishing.md, in their order, through the command line."""

import shlex

from PIL import Image

from tests.support.commands import run
from tests.support.docs import snippets


def test_the_page_runs(server, tmp_path, monkeypatch, capsys):
    for number, label in enumerate(("cat", "dog")):
        (tmp_path / "photos" / label).mkdir(parents=True)
        Image.new("RGB", (8, 8), (number * 200, 0, 0)).save(tmp_path / "photos" / label / "1.png")
    (tmp_path / "pets.yaml").write_text("name: pets\nsource: {path: photos}\n")
    (tmp_path / "animals.yaml").write_text(snippets("publishing.md", "yaml")[0])
    env = {"PREFECT_API_URL": server.url, "PREFECT_HOME": tmp_path / "prefect"}
    lines = "".join(snippets("publishing.md", "sh")).splitlines()
    said = "".join(run(*shlex.split(line)[1:], cwd=tmp_path, env=env).stdout for line in lines)
    for words in ("Published ", "Would release animals as v1", "Released animals", "every byte matches", "all is well"):
        assert words in said

    monkeypatch.chdir(tmp_path)
    exec(snippets("publishing.md", "python")[0], {})
    assert "Audited 5 archives" in capsys.readouterr().out
