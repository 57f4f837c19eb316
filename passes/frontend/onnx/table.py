"""Every supported operator. Importing the modules of converters is what registers them.

Run as a module, it rewrites the table in the page of the manual that it is given.
"""

import re
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from ocannlc.passes.frontend.onnx import operators
from ocannlc.passes.frontend.onnx.functions import EXPANDED
from ocannlc.passes.frontend.onnx.registry import OPERATORS

_FAMILIES = [import_module(f"{operators.__name__}.{module.name}") for module in iter_modules(operators.__path__)]
SUPPORTED = EXPANDED | OPERATORS.keys()


def with_current_table(page: str) -> str:
    """A family's title is the start of its module's docstring."""
    # A composition's module is named after its family's.
    homes = {name: versions[min(versions)].func.__module__.split(".")[-1] for name, versions in OPERATORS.items()}
    titles = {module.__name__.split(".")[-1]: re.split("[.:]", module.__doc__ or "")[0] for module in _FAMILIES}
    rows = {title: [name for name in homes if homes[name] == family] for family, title in titles.items()}
    rows["Through their function bodies"] = list(EXPANDED)
    lines = "".join(f"| {title} | {', '.join(sorted(names))} |\n" for title, names in rows.items() if names)
    table = f"| Family | Operators |\n|---|---|\n{lines}"
    return re.sub(r"(?s)(?<=<!-- operators -->\n).*?(?=<!-- end -->)", table, page)


if __name__ == "__main__":
    manual = Path(sys.argv[1])
    manual.write_text(with_current_table(manual.read_text()))
