"""Every supported operator. Importing the modules of converters is what registers them.

Run as a module, it rewrites the table in the page of the manual that it is given.
"""

import re
import sys
from importlib import import_module
from pathlib import Path

from ocannlc.passes.frontend.onnx.functions import EXPANDED
from ocannlc.passes.frontend.onnx.registry import OPERATORS

# The modules in `operators`, and their titles in the manual.
_FAMILIES = {
    "arithmetic": "Arithmetic and logic",
    "elementary": "Elementary functions",
    "activations": "Activations",
    "reductions": "Reductions",
    "ordering": "Running totals and order",
    "movement": "Shapes and movement",
    "lookups": "Gathers and scatters",
    "layers": "Products, norms and losses",
    "einsum": "Equations",
    "windows": "Convolution and pooling",
    "resampling": "Interpolation",
    "quantization": "Quantization",
    "recurrent": "Recurrent layers",
    "sequences": "Sequences",
    "control": "Control flow",
}
_MODULES = {title: import_module(f"ocannlc.passes.frontend.onnx.operators.{name}") for name, title in _FAMILIES.items()}
SUPPORTED = EXPANDED | OPERATORS.keys()


def with_current_table(page: str) -> str:
    rows = {
        title: [name for name, versions in OPERATORS.items() if versions[min(versions)].__module__ == module.__name__]
        for title, module in _MODULES.items()
    }
    rows["Through their function bodies"] = list(EXPANDED)
    lines = "".join(f"| {title} | {', '.join(sorted(names))} |\n" for title, names in rows.items())
    return re.sub(
        r"(?s)(?<=<!-- operators -->\n).*?(?=<!-- end -->)", f"| Family | Operators |\n|---|---|\n{lines}", page
    )


if __name__ == "__main__":
    manual = Path(sys.argv[1])
    manual.write_text(with_current_table(manual.read_text()))
