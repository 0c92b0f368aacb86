"""The manual against the code: generated parts are current, and written parts leave out no public name."""

import re

import pytest

from gpulease.model import names
from gpulease.model.parsing import KEYS, request_from_annotations
from gpulease.model.quantities import parse_memory
from gpulease.model.reasons import Reason
from gpulease.model.request import InvalidRequest
from gpulease_webhook import dialects
from gpulease_webhook.containers import VARIABLES
from tools.render_crds import CRDS, render_crds
from tools.render_reference import REFERENCE, ROOT, render_reference

PUBLIC_NAMES = [value for value in vars(names).values() if isinstance(value, str)]


def test_the_generated_reference_is_current():
    assert REFERENCE.read_text() == render_reference(), "run `python -m tools.render_reference`"


@pytest.mark.parametrize(
    ("page", "terms"),
    [
        ("reference", [name for name in PUBLIC_NAMES if re.fullmatch(r"(grant\.)?gpulease\.io/[a-z-]+", name)]),
        ("reference", list(VARIABLES)),
        ("pending", list(Reason)),
        ("migration", [*dialects.SIZE_ANNOTATIONS, *dialects.RENAMED_ANNOTATIONS, *dialects.IGNORED_KEYS]),
        ("migration", [*dialects.UNSUPPORTED_ANNOTATIONS, *dialects.UNSUPPORTED_RESOURCES]),
    ],
)
def test_every_public_name_is_explained(page, terms):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert terms and [term for term in terms if not re.search(f"`{re.escape(term)}[`:]", text)] == []


def test_every_annotation_has_an_example_that_parses():
    section = REFERENCE.read_text().partition("## Annotations")[2].partition("\n## ")[0]
    examples = dict(re.findall(r"^\| `(\S+)` \| `(\S+)` \|", section, re.MULTILINE))
    assert list(examples) == [key.annotation for key in KEYS]
    for key, value in examples.items():
        request_from_annotations({"gpulease.io/memory": "1Gi", key: value})


def test_the_table_of_sizes_is_true():
    rows = re.findall(r"^\| (`.*`) \| (?:(\d+) MiB|A refusal)", REFERENCE.read_text(), re.MULTILINE)
    assert len(rows) == 4
    for written, mib in rows:
        for text in re.findall("`(.*?)`", written):
            if mib:
                assert parse_memory(text).checked().mib == int(mib)
            else:
                with pytest.raises(InvalidRequest):
                    parse_memory(text).checked()


def test_the_architecture_page_names_files_and_functions_that_exist():
    places = re.findall(r"`(\w+/[\w/]+\.py)`((?:[:,] `[\w.]+`)*)", (ROOT / "docs/architecture.md").read_text())
    assert len(places) > 20
    for path, functions in places:
        (file,) = [*ROOT.glob(f"core/gpulease/{path}"), *ROOT.glob(f"*/{path}")]
        assert all(f"def {name}(" in file.read_text() for name in re.findall(r"(\w+)`", functions))


@pytest.mark.parametrize("page", sorted(path.name for path in (ROOT / "docs").glob("*.md")))
def test_tables_and_headings_are_set_apart_as_markdown_needs(page):
    text = re.sub(r"```.*?```", "code", (ROOT / "docs" / page).read_text(), flags=re.DOTALL)
    split_table, run_on = r"\|\n\n\|.*\n(?!\| ---).*", r"\|\n[^|\n<].*|[^\n>]\n#+ .*"
    assert re.findall(f"{split_table}|{run_on}", text) == []


PAGES = sorted(ROOT.glob("*.md")) + [page for name in ("docs", "bench", "tests") for page in (ROOT / name).glob("*.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else ()
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_crds_are_what_the_structs_declare():
    assert {path.name: path.read_text() for path in CRDS.iterdir()} == render_crds(), "run `make manifests`"
