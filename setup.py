from setuptools import find_packages, setup

BUILT_IN = ["data", "models", "optim", "evaluation", "train", "tracking"]
PLUGINS = ["fw_continual", "fw_dinado", "fw_gan", "fw_music", "fw_parsing", "fw_persona"]
PARSING = ["rapidfuzz>=3.9", "sqlglot>=30"]

setup(
    name="fw-train",
    version="0.1.0",
    description="A training framework for NLP methods that do not fit a stock trainer",
    python_requires=">=3.11",
    package_dir={"fw": "framework/fw", **{name: f"plugins/{name}" for name in PLUGINS}},
    packages=find_packages("framework") + find_packages("plugins"),
    package_data={"": ["py.typed", "*.libsonnet"], "fw": ["cli/starter/*"]},
    install_requires=[
        "attrs>=23.2",
        "filelock>=3.13",
        "jsonnet>=0.22",
        "numpy>=1.26",
        "openpyxl>=3.1",
        "pooch>=1.8",
        "rich>=13.7",
        "rouge-score>=0.1.2",
        "sacrebleu>=2.4",
        "safetensors>=0.5",
        "torch>=2.11",
        "transformers>=5.17,<6",
        "wandb>=0.32",
    ],
    extras_require={
        "continual": ["matplotlib>=3.8"],
        "dinado": ["lemminflect>=0.2.3"],
        "gan": ["scikit-learn>=1.5"],
        "hub": ["datasets>=4"],
        "music": ["matplotlib>=3.8", "pretty_midi>=0.2.11"],
        "parquet": ["pyarrow>=17"],
        "parsing": PARSING,
        "tensorboard": ["tensorboard>=2.17"],
        "bench": ["accelerate", "higher", "peft", "trl"],
        "dev": [
            *PARSING,
            "datasets>=4",
            "hypothesis",
            "import-linter",
            "lemminflect>=0.2.3",
            "matplotlib>=3.8",
            "mypy",
            "peft",
            "pretty_midi>=0.2.11",
            "pyarrow>=17",
            "pytest",
            "pytest-xdist",
            "ruff",
            "scikit-learn>=1.5",
            "tensorboard>=2.17",
        ],
    },
    entry_points={
        "console_scripts": ["fw = fw.cli:main"],
        "fw.commands": ["chat = fw_persona.command", "compose = fw_music.command"],
        "fw.plugins": [
            *(f"fw.{package} = fw.{package}" for package in BUILT_IN),
            *(f"{name} = {name}" for name in PLUGINS),
        ],
    },
)
