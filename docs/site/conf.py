"""The manual as a site. `scripts/docs` builds it from the pages that can also be read in the repository."""

import re
from pathlib import Path

import torchhw

project = "torchhw"
release = torchhw.__version__
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = ["docs/site", "docs/runs", "**/.ipynb_checkpoints"]
templates_path = [str(Path(__file__).parent)]

html_theme = "furo"
html_title = f"torchhw {release}"
html_show_copyright = False
html_copy_source = False
html_static_path = html_css_files = ["site.css"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_timeout = 300
nb_execution_raise_on_error = True
nb_output_stderr = "remove"

default_role = "py:obj"  # a name in backquotes links to its page, if it has one
autodoc_typehints = "none"  # the docstrings say in words what each argument takes
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autosummary_ignore_module_all = False
napoleon_use_ivar = True
strip_signature_backslash = True  # keeps the underscore of `coef_`
# Some file systems ignore letter case, and would give these the pages of AdaGrad and RMSProp, and so on.
autosummary_filename_map = {
    name: f"{name}-2" for name in ("torchhw.optim.Adagrad", "torchhw.optim.RMSprop")
} | {
    f"torchhw.{name}": f"torchhw.{name}-function"
    for name in ("landscape.sweep", "landscape.trace", "experiments.race", "lm.optimum")
}


def add_contents(app, page, source):
    """The sidebar lists what the two index pages link to, so there is no second list to keep up."""
    if page == root_doc:
        index = Path(app.srcdir, "docs/README.md").read_text()
        source[0] += contents("", ["docs/README.md"])
        for section in index.split("\n## ")[1:]:
            source[0] += contents(section.partition("\n")[0], [f"docs/{x}" for x in links(section)])
    elif page == "docs/guide/README":
        source[0] += contents("", [x for x in links(source[0]) if x[0].isdigit()])


def links(text):
    return list(dict.fromkeys(re.findall(r"\]\(([\w./-]+\.(?:md|rst|ipynb))\)", text)))


def contents(caption, pages):
    lines = ["", "```{toctree}", ":hidden:", *([f":caption: {caption}"] if caption else []), *pages, "```"]
    return "\n".join([*lines, ""])


def keep_formulas(app, kind, name, value, options, lines):
    """An indented block after a paragraph of a docstring is a formula or a table, to be shown as it is."""
    lines[:] = re.sub(r"(?m)^(\S.*\n\n)(?= )", r"\1::\n\n", "\n".join(lines)).split("\n")


def setup(app):
    app.connect("source-read", add_contents)
    app.connect("autodoc-process-docstring", keep_formulas, priority=400)  # before napoleon
