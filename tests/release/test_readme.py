import re
import subprocess
import sys
from pathlib import Path

from support.model import calls

ROOT = Path(__file__).parents[2]


def test_the_readmes_example_runs_as_a_script(tmp_path, model):
    def script(request):
        if request.turn == 1:
            return calls(("add", {"a": int(request.prompt.split()[2]), "b": 1}))
        return request.messages[-1]["content"]

    model.script = script
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    path = tmp_path / "example.py"
    path.write_text(example.replace("http://127.0.0.1:8000/v1", model.url))
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=100)
    assert done.stdout.splitlines() == ["ok 1.0"] * 800, done.stderr


def test_links_between_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
