"""Maps the top-level folders to import names; the rest of the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# `base`, `ops` and `scale` are common names in model repositories, so they install only below `castwise`.
FOLDERS = {
    "castwise": "api",
    "castwise.base": "base",
    "castwise.graph_rewrite": "graph_rewrite",
    "castwise.ops": "ops",
    "castwise.scale": "scale",
}

setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder)),
    ],
    package_data={"": ["py.typed", "csrc/*", "csrc/*/*", "assets/*", "tables/*"]},
    include_package_data=False,
)
