import re
import sys
from pathlib import Path


def test_the_tutorial_works_as_written(cli, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
    environment, use = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    Path("greenhouse.py").write_text(environment)
    monkeypatch.syspath_prepend(Path.cwd())
    words = re.search(r"^python -m torchlmdp\.train (.*)", page, re.M)[1].split()
    assert cli.attempt(*words) == 0, cli.err
    assert re.search(r"^Kept inputs.*\n.*\n", page, re.M)[0] in cli.out
    exec(use, {})
    del sys.modules["greenhouse"]
